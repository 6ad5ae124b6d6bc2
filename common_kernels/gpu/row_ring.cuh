// Prefetches a RowGroup's next few rows into shared memory with asynchronous copies.
//
// That keeps memory busy while the group reduces and computes, at no cost in registers. Each thread reads
// back only what it copied itself, so the ring needs no barriers.
#pragma once

#include "gpu/row_group.cuh"
#include "gpu/shared_memory.cuh"

namespace lightop::gpu {

// A matrix that the ring fetches, and its slot in each stage.
struct RingInput {
  int slot;
  const Matrix& matrix;
  Cursor cursor;
};

template <class Config, Order kOrder, bool kScalars>
class RowRing {
 public:
  using Group = RowGroup<Config, kOrder>;
  static constexpr int kSize = Group::kSize, kChunks = Group::kChunks;

  LIGHTOP_DEVICE RowRing(const RowPlan& plan, const Group& group, char* shared)
      : plan_(plan), group_(group), first_stage_(pinned_address(shared + 16 * thread_in_block())) {}

  LIGHTOP_DEVICE RingInput input(int slot, const Matrix& matrix) const { return {slot, matrix, group_.cursor(matrix)}; }

  // `request(step)` calls fetch() for each input of that step's row. start() fills the ring with it.
  template <class Request>
  LIGHTOP_DEVICE void start(Request request) {
#pragma unroll 1
    for (int step = 0; step < plan_.stages; ++step) submit(step, request);
  }
  // Calls `work(step)` on each row as it arrives, and refills the stage behind it.
  template <class Request, class Work>
  LIGHTOP_DEVICE void drain(Request request, Work work) {
    const int steps = group_.block_steps();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      await_copies<kMaxStages - 1>(plan_.stages - 1);
      work(step);
      submit(step + plan_.stages, request);
    }
    await_copies<0>(0);
  }

  // Whatever lies past the row's end, or past the last row, arrives as zeros.
  LIGHTOP_DEVICE void fetch(const RingInput& input, int step) const {
    const bool has_row = group_.has_row(step);
    if (Config::kRagged && has_row && group_.row(step) >= plan_.rows - kSize) return fetch_near_end(input, step);
    unrolled<kChunks>([&](int c) {
      const int elements = Config::kRagged ? group_.elements_to_row_end(c) : kSize;
      copy_chunk(input, step, c, has_row && (Config::kRagged || group_.reaches(c)) ? elements : 0);
    });
  }
  LIGHTOP_DEVICE Chunk<kSize> read(const RingInput& input, int chunk) const {
    const Dtype dtype = Config::dtype(input.matrix);
    RawChunk<kSize> raw = load_whole<kSize>(shared_at<char>(place(input.slot, chunk)), dtype);
    // Only a row's first chunk can begin in the row before.
    if (Config::kRagged && chunk == 0) keep_only(group_.owned(chunk), dtype, raw);
    return unpack(raw, dtype);
  }

  // Two float32 for each row.
  LIGHTOP_DEVICE void fetch_scalars(const Matrix& matrix, int step) const {
    ptx::copy_async<8>(scalars(), matrix.data + wide_product(group_.row(step), 8), group_.has_row(step) ? 8 : 0);
  }
  LIGHTOP_DEVICE float2 read_scalars() const { return *shared_at<float2>(scalars()); }

 private:
  LIGHTOP_DEVICE const char* source(const RingInput& input, int step, int chunk) const {
    return Group::address(input.matrix, group_.position(input.cursor, step, chunk));
  }

  LIGHTOP_DEVICE void copy_chunk(const RingInput& input, int step, int chunk, int elements) const {
    copy_chunk_async<kSize>(place(input.slot, chunk), source(input, step, chunk), Config::dtype(input.matrix),
                            elements);
  }

  // An asynchronous copy may read its whole chunk, however little of it is wanted, and in the last few rows
  // that could pass the tensor's end. There, partial chunks are copied by hand.
  LIGHTOP_DEVICE void fetch_near_end(const RingInput& input, int step) const {
#pragma unroll 1
    for (int c = 0; c < kChunks; ++c) {
      const int elements = group_.elements_to_row_end(c);
      if (elements == kSize) {
        copy_chunk(input, step, c, kSize);
        continue;
      }
      *shared_at<uint4>(place(input.slot, c)) = {};
      const auto* halves = reinterpret_cast<const uint16_t*>(source(input, step, c));
#pragma unroll 1
      for (int i = 0; 2 * i < elements * float_bytes(Config::dtype(input.matrix)); ++i) {
        shared_at<uint16_t>(place(input.slot, c))[i] = halves[i];
      }
    }
  }

  template <class Request>
  LIGHTOP_DEVICE void submit(int step, Request request) {
    request(step);
    ptx::end_copy_batch();
    stage_offset_ += plan_.stage_bytes;
    if (stage_offset_ == plan_.ring_bytes) stage_offset_ = 0;
  }

  LIGHTOP_DEVICE uint32_t scalars() const { return first_stage_ + stage_offset_ - 8 * thread_in_block(); }
  LIGHTOP_DEVICE uint32_t place(int slot, int chunk) const {
    constexpr int kFirstSlot = kScalars ? Config::kShare.scalar_bytes() : 0;
    constexpr int kChunkPitch = Config::kShare.tensor_bytes() / kChunks;
    return first_stage_ + stage_offset_ + kFirstSlot + (slot * kChunks + chunk) * kChunkPitch;
  }

  const RowPlan& plan_;
  const Group& group_;
  uint32_t first_stage_;
  int stage_offset_ = 0;
};

// Whether fetch_scalars can read the matrix.
inline bool fits_ring_scalars(const Matrix& matrix) { return matrix.row_bytes == 8 && is_aligned(matrix.data, 8); }

}  // namespace lightop::gpu
