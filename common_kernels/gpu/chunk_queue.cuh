// Feeds a thread its chunks of a few tensors, through a ring in shared memory that asynchronous copies keep full.
//
// That keeps memory busy without registers and without unrolling, which matters because a short kernel spends much
// of its time fetching its own code. A kernel that sweeps twice turns round in between, and finds the last chunks
// still in the ring. Each thread reads only what it copied, so there are no barriers.
#pragma once

#include "gpu/chunk_build.cuh"
#include "gpu/shared_memory.cuh"
#include "gpu/strand.cuh"

namespace lightop::gpu {

// An asynchronous copy moves at least four bytes. Single elements go through registers, as all do without such copies.
constexpr bool uses_ring(int chunk_size) { return kHasAsyncCopies && chunk_size > 1; }

// A slot of the ring has a place for each thread's chunk of each tensor.
struct QueuePlan {
  static constexpr int kPlaceBytes = 16;

  // Copies run `ahead` steps before their use. With `spare_bytes`, the ring holds as much more as fits.
  QueuePlan(int chunk_size, int threads, int tensors, int most_steps, int ahead, int spare_bytes = 0)
      : tensors(tensors),
        tensor_bytes(kPlaceBytes * threads),
        slot_bytes(tensors * tensor_bytes),
        slots(std::min(most_steps, std::max(ahead, spare_bytes / slot_bytes))),
        bytes(uses_ring(chunk_size) ? slots * slot_bytes : 0) {}

  int tensors, tensor_bytes, slot_bytes, slots, bytes;
};

template <int kSize, int kCount>
struct RawChunks {
  RawChunk<kSize> raws[kCount];

  LIGHTOP_DEVICE const RawChunk<kSize>& operator[](int input) const { return raws[input]; }
};

// Input i has layout i, if there are several. An optional input comes last, and is there if the plan has room for it.
template <class Build, int kAhead, int kLayouts, int kRequired, bool kHasOptional = false>
class ChunkQueue {
 public:
  // It starts to fill at once.
  LIGHTOP_DEVICE ChunkQueue(const QueuePlan& plan, const Strand<kLayouts>& strand, const Matrix* const* inputs)
      : plan_(plan), strand_(strand) {
    unrolled<kInputs>([&](int i) { inputs_[i] = inputs[i]; });
    if constexpr (kCopies) {
      ring_ = pinned_address(ptx::dynamic_shared_memory() + QueuePlan::kPlaceBytes * threadIdx.x);
      end_ = plan.bytes, stride_ = plan.slot_bytes;
      Spot<kLayouts> spot = strand.first;
#pragma unroll 1
      for (int step = 0; step < kAhead; ++step, spot = spot.plus(1, strand.stride)) {
        if (step < strand.steps) request(spot);
        ptx::end_copy_batch();
      }
    }
  }

  // Calls work(spot, raw_chunks) for each step.
  template <int kLoadsInFlight = Build::kSize == 1 ? 8 : 1, class Work>
  LIGHTOP_DEVICE void sweep(Work work) {
    if constexpr (kCopies) {
      auto read = [&](int i) { return load_whole<kSize>(shared_at<char>(place(reading_, i)), dtype(i)); };
      Spot<kLayouts> spot = strand_.first, coming = spot.plus(kAhead, strand_.stride);
#pragma unroll 1
      for (int step = kAhead; step < strand_.steps + kAhead; ++step) {
        ptx::await_copy_batches<kAhead - 1>();
        work(spot, gather(read));
        advance(reading_);
        if (step >= present_ && step < strand_.steps) request(coming);
        ptx::end_copy_batch();
        spot = spot.plus(1, strand_.stride), coming = coming.plus(1, strand_.stride);
      }
    } else {
      auto load = [&](Spot<kLayouts> spot) { return gather([&](int i) { return Build::load(*inputs_[i], spot[i]); }); };
      strand_.template for_each<kLoadsInFlight>(load, work);
    }
  }

  // After a sweep, makes the next go last to first.
  LIGHTOP_DEVICE void turn() {
    strand_ = strand_.reversed();
    if constexpr (kCopies) {
      const uint32_t last = end_ - stride_;
      stride_ = -stride_, end_ = start_ + stride_, start_ = last;
      advance(reading_);
      // Copying resumes with the first chunk that the ring has lost, into the first slot that comes free.
      writing_ = reading_, present_ = plan_.slots;
    }
  }

 private:
  static constexpr int kSize = Build::kSize, kInputs = kRequired + kHasOptional;
  static constexpr bool kCopies = uses_ring(kSize);

  LIGHTOP_DEVICE bool has(int input) const { return input < kRequired || plan_.tensors == kInputs; }
  LIGHTOP_DEVICE Dtype dtype(int input) const { return Build::dtype(*inputs_[input]); }
  LIGHTOP_DEVICE uint32_t place(uint32_t slot, int input) const { return ring_ + slot + input * plan_.tensor_bytes; }
  LIGHTOP_DEVICE void advance(uint32_t& slot) const { slot = slot + stride_ == end_ ? start_ : slot + stride_; }

  template <class Load>
  LIGHTOP_DEVICE RawChunks<kSize, kInputs> gather(Load load) const {
    RawChunks<kSize, kInputs> loaded;
    unrolled<kInputs>([&](int i) {
      if (has(i)) loaded.raws[i] = load(i);
    });
    return loaded;
  }

  LIGHTOP_DEVICE void request(const Spot<kLayouts>& spot) {
    unrolled<kInputs>([&](int i) {
      if (has(i)) copy_chunk_async<kSize>(place(writing_, i), Build::address(*inputs_[i], spot[i]), dtype(i));
    });
    advance(writing_);
  }

  const QueuePlan& plan_;
  const Matrix* inputs_[kInputs];
  Strand<kLayouts> strand_;
  uint32_t ring_;
  // Slots are offsets into the ring. With whole addresses here, nvcc 13.0 never finishes compiling.
  uint32_t start_ = 0, end_, stride_, reading_ = 0, writing_ = 0;
  int present_ = 0;  // how many of a sweep's first steps the ring still holds
};

}  // namespace lightop::gpu
