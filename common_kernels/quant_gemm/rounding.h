// Per-token quantisation, in operations that every device rounds alike.
#pragma once

#include <cmath>

#include "runtime/portable.h"

namespace lightop::quant_gemm {

constexpr float kLargestQuantum = 127;

// `largest` is the row's largest magnitude, and NaN if it holds a NaN. A row that is not finite gets a NaN scale.
LIGHTOP_HOST_DEVICE float token_scale(float largest) { return largest < INFINITY ? largest / kLargestQuantum : NAN; }

// Ties go to even. The limit matters only for subnormal scales.
LIGHTOP_HOST_DEVICE int quantized(float value, float scale) {
  return scale > 0 ? static_cast<int>(rintf(fminf(fmaxf(value / scale, -kLargestQuantum), kLargestQuantum))) : 0;
}

}  // namespace lightop::quant_gemm
