// The CPU kernels that give each lane a softmax of its own.
#pragma once

#include "generated/softmax_args.h"
#include "generated/softmax_backward_args.h"
#include "runtime/launch.h"
#include "softmax/problem.h"

namespace lightop::LIGHTOP_ISA {

// Only the plain softmaxes can take them.
template <class Args>
bool suits_columns(const Args& args, const SoftmaxShape& shape) {
  constexpr int64_t kFewKeys = 15;
  return shape.columns != 1 || (shape.keys <= kFewKeys && !args.attention);
}

void softmax_columns(const SoftmaxArgs& args, const SoftmaxShape& shape, Launch& launch);
void softmax_columns(const SoftmaxBackwardArgs& args, const SoftmaxShape& shape, Launch& launch);

}  // namespace lightop::LIGHTOP_ISA
