// What the CPU and GPU softmax kernels agree on.
//
// A row's logits are x * scale + bias, and minus infinity where a key is hidden. With their maximum m,
//   y = dropout(exp(logit - m) / sum(exp(logit - m))),      or, for log_softmax, logit - m - log(sum).
// With p the probabilities and g = dropout(grad_y), backward is
//   grad_logit = p * (g - sum(p * g)),                      or g - p * sum(g).
#pragma once

#include <cfloat>

#include "runtime/dropout.h"
#include "runtime/view.h"

namespace lightop::softmax {

// Maxima start from here. From minus infinity, a stretch of hidden keys would give inf - inf.
constexpr float kLowestMaximum = -FLT_MAX;

// A tensor as [batches, keys, columns], where the softmax runs over the keys.
struct SoftmaxShape {
  SoftmaxShape(const Tensor& tensor, int64_t dim) : axis(dim < 0 ? std::max<int64_t>(dim + tensor.rank(), 0) : dim) {
    for (int i = 0; i < tensor.rank(); ++i) (i < axis ? batches : i == axis ? keys : columns) *= tensor.size(i);
  }

  // With one column, the tensor is rows of keys.
  View as_rows(const Tensor& tensor) const { return View(tensor).with_axis_last(axis); }

  int axis;
  int64_t batches = 1, keys = 1, columns = 1;
};

// A mask or a bias, with a row for each of the scores' rows.
inline StridedRows broadcast_rows(const Tensor& tensor, const Tensor& scores) {
  const View view = View(tensor).broadcast_to(scores);
  return StridedRows(view.tensor());
}

// The causal mask, which lines the last query up with the last key.
struct Causality {
  Causality(bool causal, const Tensor& scores, const lightop_context& context) : active(causal) {
    if (!causal) return;
    const int axis = scores.rank() - 2;
    const bool sharded = context.shard_rank == scores.rank() && context.global_shape && context.shard_offset;
    queries = std::max<int64_t>(scores.size(axis), 1);
    keys_of_first = scores.width() + 1 - (sharded ? context.global_shape[axis] - context.shard_offset[axis] : queries);
  }

  bool active;
  int64_t queries = 1;
  int64_t keys_of_first = 0;  // that the first query sees, if positive. Each later query sees one more.
};

// Groups the rows of the scores by the row of the bias that they share.
struct BiasRows {
  // With an absent bias, each row is on its own.
  BiasRows(const Tensor& bias, const Tensor& scores) {
    int64_t own[LIGHTOP_MAX_RANK], shared[LIGHTOP_MAX_RANK], strides[LIGHTOP_MAX_RANK];
    const int axes = scores.rank() - 1;
    for (int axis = axes - 1; axis >= 0; --axis) {
      const int bias_axis = bias ? axis - (scores.rank() - bias.rank()) : 0;
      const bool broadcasts = bias && (bias_axis < 0 || bias.size(bias_axis) == 1);
      own[axis] = broadcasts ? 1 : scores.size(axis), shared[axis] = broadcasts ? scores.size(axis) : 1;
      strides[axis] = count * repeats;
      count *= own[axis], repeats *= shared[axis];
    }
    first_row = RowIndexer(own, strides, axes), row_offset = RowIndexer(shared, strides, axes);
  }

  LIGHTOP_HOST_DEVICE int64_t row(int64_t bias_row, int64_t repeat) const {
    return first_row(bias_row) + row_offset(repeat);
  }

  int64_t count = 1, repeats = 1;
  RowIndexer first_row, row_offset;
};

// A bias that is the same for all of a row's keys changes nothing.
inline bool has_zero_gradient(const Tensor& bias, const Tensor& scores) {
  return bias.width() == 1 || scores.elements() == 0;
}

}  // namespace lightop::softmax
