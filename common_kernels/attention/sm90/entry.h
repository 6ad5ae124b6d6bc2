// How attention's host code reaches its Hopper kernels.
#pragma once

#include "attention/gpu/plan.h"

namespace lightop::attention::hopper {

// Whether the card, the dtypes and the extents suit them.
bool may_take(const gpu::AttentionPlan& plan, const Launch& launch);

// These take their workspace whatever the addresses are, and return whether they ran: not while sizing, and not if the
// copy engine cannot read a tensor. Backward leaves a dense bias's gradient in plan.grad_logits.
bool run_forward(const gpu::AttentionPlan& plan, Launch& launch);
bool run_backward(const gpu::AttentionBackwardPlan& plan, const Tensor& grad_relative_bias, Launch& launch);

}  // namespace lightop::attention::hopper
