// What the CTC and RNN-T kernels of every device make of a sample.
//
// A sample is invalid if a length is out of range, or if one of its labels is no class or is the blank. Its loss is
// then NaN, and so is its whole gradient. A row within its lengths that holds NaN or +inf, or only -inf, makes its loss
// NaN too. A valid sample's padding may hold anything, and gets a gradient of zero. The rest of its gradient is NaN
// unless the loss is finite, or zero_infinity has made both zero.
#pragma once

#include "runtime/error.h"
#include "runtime/tensor.h"

namespace lightop::lattice {

// An int32 or int64 tensor of one or two axes, with any strides.
struct Integers {
  explicit Integers(const Tensor& tensor)
      : data(tensor.data()),
        row_stride(tensor.rank() == 2 ? tensor.stride(0) : 0),
        stride(tensor.stride(-1)),
        is_wide(tensor.dtype() == LIGHTOP_INT64) {}

  LIGHTOP_HOST_DEVICE int64_t operator()(int64_t index, int64_t row = 0) const {
    const int64_t at = row * row_stride + index * stride;
    return is_wide ? reinterpret_cast<const int64_t*>(data)[at] : reinterpret_cast<const int32_t*>(data)[at];
  }

  const char* data;
  int64_t row_stride, stride;
  bool is_wide;
};

inline void require_dense(const Tensor& saved, const char* name) {
  if (!saved.is_dense()) fail(LIGHTOP_INVALID_VALUE, name, " must be dense, as forward made it");
}

inline int64_t blank_class(int64_t blank, int64_t classes) { return blank < 0 ? blank + classes : blank; }

LIGHTOP_HOST_DEVICE bool is_label(int64_t value, int64_t blank, int64_t classes) {
  return value >= 0 && value < classes && value != blank;
}

// How many of the `total` concatenated labels a sample takes. With an impossible length it takes none, so that the
// samples after it keep theirs. One whose labels would pass the end is invalid.
LIGHTOP_HOST_DEVICE int64_t labels_taken(int64_t length, int64_t total) {
  return length >= 0 && length <= total ? length : 0;
}

// How many samples a mean is over: those of all shards. `axis` is theirs in the op's first result.
inline int64_t samples_in_mean(const lightop_context& context, int axis, int64_t own_samples) {
  return context.shard_rank > axis && context.global_shape ? context.global_shape[axis] : own_samples;
}

// A sample's share of `loss`. CTC's mean divides by the number of labels too, and RNN-T passes none.
LIGHTOP_HOST_DEVICE float weight_in_loss(bool mean, int64_t samples, int64_t labels = 0) {
  return mean ? 1 / (static_cast<float>(samples) * (labels > 1 ? labels : 1)) : 1;
}

}  // namespace lightop::lattice
