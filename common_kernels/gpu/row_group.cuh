// One thread's place in a RowPlan: its rows, and the columns that it owns in every one of them.
//
// Chunks are aligned in memory, not in the row. Where the width is no multiple of the chunk size, the row
// is "ragged": its first and last chunks are shared with its neighbours and only partly owned. Odd widths
// thus keep full-width loads and stores, and dropout keeps one Philox block to a chunk.
#pragma once

#include "gpu/column_sums.cuh"
#include "gpu/row_plan.h"

namespace lightop::gpu {

enum class Order { kAscending, kDescending };

// `Config` gives kShare, kRagged, and dtype(matrix), which is a constant in a kernel built for one dtype.
template <class Config>
class RowGroup {
 public:
  static constexpr int kSize = Config::kShare.chunk_size, kChunks = Config::kShare.chunks();

  LIGHTOP_DEVICE RowGroup(const RowPlan& plan, Order order) : plan_(plan) {
    const int first_row = blockIdx.x / plan.cluster_size * plan.groups + threadIdx.x / plan.group_threads;
    steps_ = first_row < plan.row_step ? plan.whole_steps + (first_row < plan.extra_rows) : 0;
    descending_ = order == Order::kDescending;
    start_row_ = descending_ ? first_row + (steps_ - 1) * plan.row_step : first_row;

    const int thread = blockIdx.x % plan.cluster_size * plan.group_threads + threadIdx.x % plan.group_threads;
    const int lead = Config::kRagged ? first_row * (plan.width % kSize) % kSize : 0;
    first_column_ = thread * kSize - lead;
  }

  // Short rows share a warp, which goes on while any of its groups has a row.
  LIGHTOP_DEVICE bool warp_has_row(int step) const { return any_lane(has_row(step)); }
  LIGHTOP_DEVICE bool has_row(int step) const { return step < steps_; }
  LIGHTOP_DEVICE int row(int step) const { return start_row_ + (descending_ ? -step : step) * plan_.row_step; }
  LIGHTOP_DEVICE bool is_leader() const { return first_column_ <= 0; }

  LIGHTOP_DEVICE int column(int chunk) const {
    return first_column_ + chunk * plan_.cluster_size * plan_.group_threads * kSize;
  }
  LIGHTOP_DEVICE bool reaches(int chunk) const { return column(chunk) < plan_.width; }
  LIGHTOP_DEVICE int elements_to_row_end(int chunk) const {
    if (Config::kRagged) return min(max(plan_.width - column(chunk), 0), kSize);
    return reaches(chunk) ? kSize : 0;
  }
  LIGHTOP_DEVICE ElementSet owned(int chunk) const {
    if (Config::kRagged) return elements_within<kSize>(column(chunk), plan_.width);
    return reaches(chunk) ? kAllElements<kSize> : 0;
  }

  LIGHTOP_DEVICE char* address(const Matrix& matrix, int step, int chunk) const {
    return matrix.data + int64_t{row(step)} * static_cast<int>(matrix.row_bytes) +
           column(chunk) * float_bytes(Config::dtype(matrix));
  }

  LIGHTOP_DEVICE void store(const Matrix& matrix, int step, int chunk, const RawChunk<kSize>& raw) const {
    if (!has_row(step)) return;
    if (owned(chunk) == kAllElements<kSize>) {
      store_whole(address(matrix, step, chunk), Config::dtype(matrix), raw);
    } else if (Config::kRagged && reaches(chunk)) {
      store_each(address(matrix, step, chunk), Config::dtype(matrix), owned(chunk), raw);
    }
  }
  LIGHTOP_DEVICE void store(const Matrix& matrix, int step, int chunk, const Chunk<kSize>& values) const {
    store(matrix, step, chunk, pack(values, Config::dtype(matrix)));
  }

  // Adds up the block's groups and leaves the result as this cluster's partial row. The whole block must
  // call it. `scratch` is shared memory for a float per owned element.
  LIGHTOP_DEVICE void leave_partial(const ColumnSum& sum, const Chunk<kSize> (&totals)[kChunks], float* scratch) const {
    if (!sum) return;
    float* partial = sum.partials + int64_t{blockIdx.x} / plan_.cluster_size * plan_.width;
    float* target = plan_.groups == 1 ? partial : scratch + threadIdx.x / plan_.group_threads * plan_.width;
    __syncthreads();
    unrolled<kChunks>([&](int c) {
      store_some(reinterpret_cast<char*>(target + column(c)), LIGHTOP_FLOAT32, owned(c),
                 pack(totals[c], LIGHTOP_FLOAT32));
    });
    if (plan_.groups == 1) return;
    __syncthreads();
    for (int at = threadIdx.x; at < plan_.width; at += blockDim.x) {
      float total = 0;
      for (int group = 0; group < plan_.groups; ++group) total += scratch[group * plan_.width + at];
      partial[at] = total;
    }
  }

 private:
  const RowPlan& plan_;
  bool descending_;
  int steps_, start_row_, first_column_;
};

// Whether a RowGroup's chunks of this matrix are aligned in every row.
inline bool rows_are_aligned(const Matrix& matrix, int64_t width, int chunk_size) {
  if (!matrix) return true;
  const int64_t spacing = matrix.row_bytes / float_bytes(matrix.dtype);
  return is_aligned(matrix.data, chunk_alignment(chunk_size, matrix.dtype)) && matrix.row_bytes >= 0 &&
         matrix.row_bytes <= INT32_MAX && (spacing - width) % chunk_size == 0;
}

}  // namespace lightop::gpu
