// Elementary functions of vectors, and with them the activations.
#pragma once

#include <cmath>

#include "runtime/activation.h"
#include "simd/vec.h"

namespace lightop::LIGHTOP_ISA {

struct Math {
  using Real = Vec;

  LIGHTOP_INLINE static Vec splat(float value) { return LIGHTOP_ISA::splat(value); }
  LIGHTOP_INLINE static Vec abs(Vec x) { return (Vec)((Words)x & 0x7FFFFFFF); }
  LIGHTOP_INLINE static Vec reciprocal(Vec x) { return 1.f / x; }

  // Within one unit in the last place. It is zero below 2^-125, since subnormal arithmetic can be slow.
  LIGHTOP_INLINE static Vec exp(Vec x) {
    constexpr float kLowest = -86.6f, kHighest = 89;  // the latter overflows
    constexpr float kLog2E = 1.442695041f, kLn2High = 0.693359375f, kLn2Low = -2.121944401e-4f;
    // Adding this rounds to an integer n, and leaves the biased exponent of 2^(n - 1) in the low bits.
    constexpr float kShifter = 0x1.8p23f + 126;
    const Vec bounded = x > kHighest ? splat(kHighest) : x < kLowest ? splat(kLowest) : x;
    const Vec shifted = bounded * kLog2E + kShifter, n = shifted - kShifter;
    const Vec r = bounded - n * kLn2High - n * kLn2Low, square = r * r;
    // A minimax fit of 2 (exp(r) - 1 - r) / r^2, arranged to shorten the chain of dependent steps.
    const Vec rest =
        (r * 0.333330412f + 0.999999868f) + square * ((r * 0.01673743024f + 0.0833367758f) + square * 0.00276291966f);
    const Vec twice = square * rest + (r + r) + 2.f;
    return x < kLowest ? Vec{} : twice * (Vec)((Words)shifted << 23);
  }

  LIGHTOP_INLINE static Vec pow(Vec x, float exponent) {
    if (exponent == 1) return x;
    if (exponent == 2) return x * x;
    if (exponent == 3) return x * x * x;
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::pow(x[lane], exponent);
    return x;
  }
};

template <int kAct>
LIGHTOP_INLINE Activated<Vec> activated(Vec x, float parameter = 0) {
  return Activations<Math>::apply<kAct>(x, parameter);
}

}  // namespace lightop::LIGHTOP_ISA
