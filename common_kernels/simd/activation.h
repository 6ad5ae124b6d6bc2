// An activation that is chosen at run time, as a pass over a tile. It is compiled once for all kernels.
#pragma once

#include <cstdint>

#include "generated/act_enum.h"

namespace lightop::LIGHTOP_ISA {

// `result` may be one of the other arrays.
void activate(Act act, float parameter, const float* x, float* result, int64_t count);
void multiply_by_slope(Act act, float parameter, const float* x, const float* grad, float* result, int64_t count);

}  // namespace lightop::LIGHTOP_ISA
