// The CPU's kernels for frozen statistics in planar order, as after a convolution.
#pragma once

#include "channel_norm/problem.h"
#include "generated/channel_norm_args.h"
#include "generated/channel_norm_backward_args.h"
#include "runtime/launch.h"

namespace lightop::channel_norm::LIGHTOP_ISA {

// These return false, having done nothing, for any other call, and for one that wants the weight's gradient.
bool run_frozen_planes(const ChannelNormArgs& args, Launch& launch);
bool run_frozen_planes(const ChannelNormBackwardArgs& args, Launch& launch);

}  // namespace lightop::channel_norm::LIGHTOP_ISA
