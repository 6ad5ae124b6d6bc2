#include "runtime/dropout.h"

#include <algorithm>

#include "runtime/error.h"

namespace lightop {

GlobalRows::GlobalRows(const Tensor& local, const lightop_context& context) {
  const bool sharded = context.shard_rank != 0;
  if (sharded && (context.shard_rank != local.rank() || !context.global_shape || !context.shard_offset)) {
    fail(LIGHTOP_INVALID_VALUE, "a shard needs a global shape and an offset of rank ", local.rank());
  }
  int64_t strides[LIGHTOP_MAX_RANK], stride = 1, base = 0;
  for (int axis = local.rank() - 1; axis >= 0; --axis) {
    const int64_t extent = sharded ? context.global_shape[axis] : local.size(axis);
    const int64_t offset = sharded ? context.shard_offset[axis] : 0;
    strides[axis] = stride;
    if (offset < 0 || extent < offset || extent - offset < local.size(axis) ||
        __builtin_mul_overflow(stride, std::max<int64_t>(extent, 1), &stride)) {
      fail(LIGHTOP_INVALID_VALUE, "a shard of shape ", shape_text(local.shape(), local.rank()), " at ",
           shape_text(context.shard_offset, local.rank()), " does not fit in the global shape ",
           shape_text(context.global_shape, local.rank()));
    }
    base += offset * strides[axis];
  }
  first_element = RowIndexer(local.shape(), strides, local.rank() - 1, base);
  is_shard = sharded;
  first_sample = sharded ? context.shard_offset[0] : 0;
  rows_per_sample = local.rank() < 2 ? 1 : std::max<int64_t>(local.rows() / std::max<int64_t>(local.size(0), 1), 1);
}

}  // namespace lightop
