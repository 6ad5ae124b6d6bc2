// The CPU kernels for other shapes than long rows.
#pragma once

#include "generated/softmax_args.h"
#include "generated/softmax_backward_args.h"
#include "runtime/launch.h"
#include "softmax/problem.h"

namespace lightop::softmax::LIGHTOP_ISA {

// Column kernels give each lane a softmax of its own. Only the plain softmaxes can take them.
template <class Args>
bool suits_columns(const Args& args, const SoftmaxShape& shape) {
  constexpr int64_t kFewKeys = 15;
  return shape.columns != 1 || (shape.keys <= kFewKeys && !args.attention);
}

void softmax_columns(const SoftmaxArgs& args, const SoftmaxShape& shape, Launch& launch);
void softmax_columns(const SoftmaxBackwardArgs& args, const SoftmaxShape& shape, Launch& launch);

// Short-row kernels take several dense rows at a time. Backward needs y, and gives only grad_x.
constexpr int64_t kMostShortKeys = 256;

inline bool suits_short_rows(const SoftmaxShape& shape, const Tensor& input) {
  return shape.keys <= kMostShortKeys && input && input.elements() > 0 && input.is_dense();
}

void softmax_short_rows(const SoftmaxArgs& args, const SoftmaxShape& shape, Launch& launch);
void softmax_short_rows(const SoftmaxBackwardArgs& args, const SoftmaxShape& shape, Launch& launch);

}  // namespace lightop::softmax::LIGHTOP_ISA
