// What the kernels that keep rows in registers share, beyond their groups, rings and reducers.
#pragma once

#include "gpu/chunk_build.cuh"
#include "gpu/dropout.cuh"
#include "gpu/launch.cuh"
#include "gpu/row_group.cuh"

namespace lightop::gpu {

// The dropout masks of a thread's chunks of one row.
template <class Group, int kSize, int kChunks>
LIGHTOP_DEVICE void make_masks(const Group& group, int step, const GlobalRows& global, int width, uint64_t seed,
                               MaskChunk<kSize> (&result)[kChunks]) {
  uint64_t shard_offset = 0;
  if (global.is_shard) {
    shard_offset = (global.first_element(group.row(step)) - int64_t{group.row(step)} * width) / kSize;
  }
  unrolled<kChunks>(
      [&](int c) { result[c] = aligned_mask<kSize>(shard_offset + group.dense_position(step, c), seed); });
}

// False where chunks would straddle a 16-byte line or, unless `dropout_rows` is null, a Philox block.
inline bool can_stay_resident(const std::optional<RowPlan>& plan, Matrices matrices, const GlobalRows* dropout_rows) {
  if (!plan) return false;
  const int chunk_size = plan->share.chunk_size;
  for (const Matrix& matrix : matrices) {
    if (!fits_row_groups(matrix, plan->rows, plan->width, chunk_size)) return false;
  }
  return !dropout_rows || dropout_rows->first_element.congruent(plan->width, chunk_size);
}

inline Grid grid_for(const RowPlan& plan) {
  return {dim3(plan.cluster_size, plan.clusters), dim3(plan.group_threads, plan.groups), plan.ring_bytes,
          plan.cluster_size};
}

}  // namespace lightop::gpu
