// Prefetches a RowGroup's next few rows into shared memory with asynchronous copies.
//
// That keeps memory busy while the group reduces and computes, at no cost in registers. Each thread reads
// back only what it copied itself, so the ring needs no barriers.
#pragma once

#include "gpu/row_group.cuh"

namespace lightop::gpu {

// Copies `source_bytes`, and fills the rest of the kBytes with zeros.
template <int kBytes>
LIGHTOP_DEVICE void copy_async(char* shared, const char* global, int source_bytes) {
  const uint32_t target = __cvta_generic_to_shared(shared);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global), "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(global), "n"(kBytes),
                 "r"(source_bytes)
                 : "memory");
  }
}

// Waits until at most `pending` batches of copies are in flight. The instruction takes only a constant.
template <int kPending = kMaxStages - 1>
LIGHTOP_DEVICE void await_copies(int pending) {
  if (kPending == 0 || pending >= kPending) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  } else if constexpr (kPending > 0) {
    await_copies<kPending - 1>(pending);
  }
}

template <class Config, bool kScalars>
class RowRing {
 public:
  static constexpr int kSize = RowGroup<Config>::kSize, kChunks = RowGroup<Config>::kChunks;

  LIGHTOP_DEVICE RowRing(const RowPlan& plan, const RowGroup<Config>& group, char* shared)
      : plan_(plan), group_(group), shared_(shared) {}

  // `request(step)` calls fetch() for each tensor of that step's row. start() fills the ring with it.
  template <class Request>
  LIGHTOP_DEVICE void start(Request request) {
#pragma unroll 1
    for (int step = 0; step < plan_.stages; ++step) submit(step, request);
  }
  // Calls `work(step)` on each row as it arrives, and refills the stage behind it.
  template <class Request, class Work>
  LIGHTOP_DEVICE void drain(Request request, Work work) {
#pragma unroll 1
    for (int step = 0; group_.warp_has_row(step); ++step) {
      await_copies(plan_.stages - 1);
      work(step);
      submit(step + plan_.stages, request);
    }
    await_copies(0);
  }

  // Whatever lies past the row's end, or past the last row, arrives as zeros.
  LIGHTOP_DEVICE void fetch(int slot, const Matrix& matrix, int step) const {
    const int bytes = float_bytes(Config::dtype(matrix));
    unrolled<kChunks>([&](int c) {
      const int wanted = group_.has_row(step) ? group_.elements_to_row_end(c) * bytes : 0;
      if (kSize * bytes == 8) {
        copy_async<8>(place(slot, c, bytes), group_.address(matrix, step, c), wanted);
      } else {
        copy_async<16>(place(slot, c, bytes), group_.address(matrix, step, c), wanted);
      }
    });
  }
  LIGHTOP_DEVICE Chunk<kSize> read(int slot, const Matrix& matrix, int chunk) const {
    const Dtype dtype = Config::dtype(matrix);
    Chunk<kSize> values = unpack(load_whole<kSize>(place(slot, chunk, float_bytes(dtype)), dtype), dtype);
    // Only a row's first chunk can begin in the row before.
    if (Config::kRagged && chunk == 0) keep_only(group_.owned(chunk), values);
    return values;
  }

  // Two float32 for each row.
  LIGHTOP_DEVICE void fetch_scalars(const Matrix& matrix, int step) const {
    const char* source = matrix.address(group_.row(step), 0);
    unrolled<2>([&](int i) { copy_async<4>(scalars() + 4 * i, source + 4 * i, group_.has_row(step) ? 4 : 0); });
  }
  LIGHTOP_DEVICE float2 read_scalars() const { return *reinterpret_cast<const float2*>(scalars()); }

 private:
  template <class Request>
  LIGHTOP_DEVICE void submit(int step, Request request) {
    request(step);
    asm volatile("cp.async.commit_group;" ::: "memory");
    stage_offset_ += plan_.stage_bytes;
    if (stage_offset_ == plan_.stages * plan_.stage_bytes) stage_offset_ = 0;
  }

  LIGHTOP_DEVICE char* scalars() const { return shared_ + stage_offset_ + threadIdx.x * sizeof(float2); }
  LIGHTOP_DEVICE char* place(int slot, int chunk, int element_bytes) const {
    constexpr int kFirstSlot = kScalars ? Config::kShare.scalar_bytes() : 0;
    constexpr int kChunkPitch = Config::kShare.tensor_bytes() / kChunks;
    return shared_ + stage_offset_ + kFirstSlot + (slot * kChunks + chunk) * kChunkPitch +
           threadIdx.x * kSize * element_bytes;
  }

  const RowPlan& plan_;
  const RowGroup<Config>& group_;
  char* shared_;
  int stage_offset_ = 0;
};

}  // namespace lightop::gpu
