// Per-token quantisation, in operations that every device rounds alike.
#pragma once

#include <cmath>

#include "runtime/portable.h"

namespace lightop::quant_gemm {

constexpr float kLargestQuantum = 127, kLargestFp8 = 448, kSmallestNormalFp8 = 0x1p-6f;
// A float32 has this many more bits of mantissa than an FP8 (e4m3), and its exponent's bias is this much larger.
constexpr int kFp8DroppedBits = 20, kFp8Rebias = 120;

// `largest` is the row's largest magnitude, and NaN if it holds a NaN. A row that is not finite gets a NaN scale.
LIGHTOP_HOST_DEVICE float token_scale(float largest, float limit) { return largest < INFINITY ? largest / limit : NAN; }

// What is then rounded, with ties to even. The limit matters only for subnormal scales.
LIGHTOP_HOST_DEVICE float limited_quotient(float value, float scale, float limit) {
  return scale > 0 ? fminf(fmaxf(value / scale, -limit), limit) : 0;
}

}  // namespace lightop::quant_gemm
