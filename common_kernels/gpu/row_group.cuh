// One thread's place in a RowPlan: its rows, and the columns that it owns in every one of them.
//
// Chunks are aligned in memory, not in the row. Where the width is no multiple of the chunk size, the row
// is "ragged": its first and last chunks are shared with its neighbours and only partly owned. Odd widths
// thus keep full-width loads and stores, and dropout keeps one Philox block to a chunk.
//
// Integer instructions run at half rate, and a fused norm has few slots to spare. So positions are 32-bit
// counts of chunks, and an address costs one multiply-add.
#pragma once

#include <algorithm>

#include "gpu/column_sums.cuh"
#include "gpu/launch.cuh"
#include "gpu/row_plan.h"

namespace lightop::gpu {

// Where a thread's first chunk lies in a matrix, at each step.
struct Cursor {
  uint32_t start, per_step;

  LIGHTOP_DEVICE uint32_t at(int step) const { return start + step * per_step; }
};

// `Config` gives kShare, kRagged, and dtype(matrix), which is a constant in a kernel built for one dtype.
template <class Config, Order kOrder>
class RowGroup {
 public:
  static constexpr int kSize = Config::kShare.chunk_size, kChunks = Config::kShare.chunks();

  LIGHTOP_DEVICE explicit RowGroup(const RowPlan& plan) : plan_(plan) {
    const int first_row = blockIdx.y * blockDim.y + threadIdx.y;
    steps_ = steps_from(first_row);
    start_row_ = kOrder == Order::kDescending ? first_row + max(steps_ - 1, 0) * plan.row_step : first_row;
    thread_ = blockIdx.x * blockDim.x + threadIdx.x;
    lead_ = Config::kRagged ? static_cast<unsigned>(first_row * plan.width) % kSize : 0;
    dense_ = cursor(plan.width);
  }

  // All groups take as many steps as the block's first, idly if need be, so that every warp meets as many barriers.
  LIGHTOP_DEVICE int block_steps() const { return steps_from(blockIdx.y * blockDim.y); }
  LIGHTOP_DEVICE bool has_row(int step) const { return step < steps_; }
  LIGHTOP_DEVICE int row(int step) const { return start_row_ + step * signed_row_step(); }
  LIGHTOP_DEVICE bool is_leader() const { return thread_ == 0; }

  LIGHTOP_DEVICE int column(int chunk) const { return (thread_ + chunk * plan_.row_threads) * kSize - lead_; }
  LIGHTOP_DEVICE bool reaches(int chunk) const { return column(chunk) < plan_.width; }
  LIGHTOP_DEVICE int elements_to_row_end(int chunk) const { return min(max(plan_.width - column(chunk), 0), kSize); }
  LIGHTOP_DEVICE ElementSet owned(int chunk) const {
    if (Config::kRagged) return elements_within<kSize>(column(chunk), plan_.width);
    return reaches(chunk) ? kAllElements<kSize> : 0;
  }
  LIGHTOP_DEVICE bool owns_whole(int chunk) const {
    return Config::kRagged ? owned(chunk) == kAllElements<kSize> : reaches(chunk);
  }

  LIGHTOP_DEVICE Cursor cursor(const Matrix& matrix) const {
    return cursor(matrix.row_bytes >> (Config::dtype(matrix) == LIGHTOP_FLOAT32 ? 2 : 1));
  }
  LIGHTOP_DEVICE uint32_t position(const Cursor& cursor, int step, int chunk) const {
    return cursor.at(step) + chunk * plan_.row_threads;
  }
  // Times kSize, this is the row-major index of the chunk's first element.
  LIGHTOP_DEVICE uint32_t dense_position(int step, int chunk) const { return position(dense_, step, chunk); }
  LIGHTOP_DEVICE static char* address(const Matrix& matrix, uint32_t position) {
    return matrix.data + wide_product(position, kSize * float_bytes(Config::dtype(matrix)));
  }

  LIGHTOP_DEVICE RawChunk<kSize> load(const Vector& parameter, int chunk) const {
    return parameter.load<kSize, !Config::kRagged>(column(chunk), owned(chunk));
  }

  // The matrix must be dense.
  LIGHTOP_DEVICE void store(const Matrix& matrix, int step, int chunk, const RawChunk<kSize>& raw) const {
    char* target = address(matrix, dense_position(step, chunk));
    if (has_row(step) && owns_whole(chunk)) {
      store_whole(target, Config::dtype(matrix), raw);
    } else if (Config::kRagged && has_row(step) && owned(chunk)) {
      if (Config::dtype(matrix) == LIGHTOP_FLOAT32) return store_each(target, LIGHTOP_FLOAT32, owned(chunk), raw);
      store_pieces<kSize>(target, owned(chunk), raw);
    }
  }
  LIGHTOP_DEVICE void store(const Matrix& matrix, int step, int chunk, const Chunk<kSize>& values) const {
    store(matrix, step, chunk, pack(values, Config::dtype(matrix)));
  }

  // Leaves the totals in the plan's partial rows. The whole block must call it. `scratch` is shared memory
  // for a float per element of each thread's share.
  LIGHTOP_DEVICE void leave_partial(const ColumnSum& sum, const Chunk<kSize> (&totals)[kChunks], float* scratch) const {
    if (!sum) return;
    const int pitch = ColumnSum::pitch(plan_.width);
    auto write_row = [&](float* row) {
      unrolled<kChunks>([&](int c) {
        char* target = reinterpret_cast<char*>(row + column(c));
        if (Config::kRagged) {
          store_each(target, LIGHTOP_FLOAT32, owned(c), pack(totals[c], LIGHTOP_FLOAT32));
        } else if (reaches(c)) {
          store_whole(target, LIGHTOP_FLOAT32, pack(totals[c], LIGHTOP_FLOAT32));
        }
      });
    };
    if (!plan_.merges_groups) return write_row(sum.partials + int64_t{blockIdx.y * blockDim.y + threadIdx.y} * pitch);

    __syncthreads();
    write_row(scratch + threadIdx.y * pitch);
    __syncthreads();
#pragma unroll 1
    for (int at = 4 * thread_in_block(); at < pitch; at += 4 * blockDim.x * blockDim.y) {
      float4 total{};
#pragma unroll 2
      for (int group = 0; group < plan_.groups; ++group) {
        const float4 part = *reinterpret_cast<const float4*>(scratch + group * pitch + at);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      *reinterpret_cast<float4*>(sum.partials + int64_t{blockIdx.y} * pitch + at) = total;
    }
  }

 private:
  LIGHTOP_DEVICE int steps_from(int first_row) const {
    return first_row < plan_.row_step ? plan_.whole_steps + (first_row < plan_.extra_rows) : 0;
  }
  LIGHTOP_DEVICE int signed_row_step() const { return kOrder == Order::kDescending ? -plan_.row_step : plan_.row_step; }
  LIGHTOP_DEVICE Cursor cursor(int64_t spacing) const {
    constexpr int kShift = kSize == 8 ? 3 : 2;
    return {static_cast<uint32_t>(start_row_ * spacing >> kShift) + thread_,
            static_cast<uint32_t>(signed_row_step() * spacing >> kShift)};
  }

  const RowPlan& plan_;
  int steps_, start_row_, thread_, lead_;
  Cursor dense_;
};

// Whether a RowGroup can address the matrix: its chunks are aligned in every row, and can be counted in 32 bits.
inline bool fits_row_groups(const Matrix& matrix, int64_t rows, int64_t width, int chunk_size) {
  if (!matrix) return true;
  const int64_t spacing = matrix.row_bytes / float_bytes(matrix.dtype);
  return is_aligned(matrix.data, chunk_alignment(chunk_size, matrix.dtype)) && spacing >= 0 &&
         (spacing - width) % chunk_size == 0 && std::max(spacing, width) / chunk_size < UINT32_MAX / rows;
}

}  // namespace lightop::gpu
