// Softmax on the CPU over an axis that is not the last.
#pragma once

#include "generated/softmax_args.h"
#include "generated/softmax_backward_args.h"
#include "runtime/launch.h"
#include "softmax/problem.h"

namespace lightop::LIGHTOP_ISA {

void softmax_columns(const SoftmaxArgs& args, const SoftmaxShape& shape, Launch& launch);
void softmax_columns(const SoftmaxBackwardArgs& args, const SoftmaxShape& shape, Launch& launch);

}  // namespace lightop::LIGHTOP_ISA
