// The CPU's convolution tactics.
#pragma once

#include "conv/tactic.h"

namespace lightop::LIGHTOP_ISA {

void conv_baseline(const ConvArgs& args, const ConvShape& shape, Launch& launch);

}  // namespace lightop::LIGHTOP_ISA
