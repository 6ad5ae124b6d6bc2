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

  LIGHTOP_INLINE static Vec at_most(Vec x, float limit) { return smaller(x, splat(limit)); }

  // Zero below about 2^-125, since subnormal arithmetic can be slow.
  LIGHTOP_INLINE static Vec exp(Vec x) { return exp_of_negative(at_most(x, kOverflows)); }

  LIGHTOP_INLINE static Vec exp_of_negative(Vec x) {
    const Reduced reduced(x);
    return reduced.half_scale * (reduced.slope * reduced.r + 2.f);
  }

  LIGHTOP_INLINE static Vec expm1(Vec x) {
    const Reduced reduced(at_most(x, kOverflows));
    return 2.f * (reduced.half_scale * (reduced.slope * reduced.r * 0.5f) + (reduced.half_scale - 0.5f));
  }

  LIGHTOP_INLINE static Vec pow(Vec x, float exponent) {
    if (exponent == 1) return x;
    if (exponent == 2) return x * x;
    if (exponent == 3) return x * x * x;
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::pow(x[lane], exponent);
    return x;
  }

 private:
  static constexpr float kOverflows = 89;

  // exp(x) is half_scale * (2 + slope * r). Halving the scale lets it reach both zero and the largest results.
  struct Reduced {
    LIGHTOP_INLINE explicit Reduced(Vec x) {
      constexpr float kUnderflows = -87.3f, kLog2E = 1.442695041f;
      // Adding this rounds to an integer n, and leaves the biased exponent of 2^(n - 1) in the low bits.
      constexpr float kShifter = 0x1.8p23f + 126;
      const Vec bounded = larger(x, splat(kUnderflows)), shifted = bounded * kLog2E + kShifter, n = shifted - kShifter;
      half_scale = (Vec)((Words)shifted << 23);
#ifdef __FP_FAST_FMAF
      r = bounded - n * 0.693147182f;
#else
      r = bounded - n * 0.693359375f + n * 2.121944401e-4f;  // ln 2 in two parts, so that the first product is exact
#endif
      // A minimax fit, to within 4e-9.
      slope =
          ((((r * 0.00276291966f + 0.01673743024f) * r + 0.0833367758f) * r + 0.333330412f) * r + 0.999999868f) * r +
          2.f;
    }

    Vec half_scale, r, slope;
  };
};

template <Act kAct>
LIGHTOP_INLINE Activated<Vec> activated(Vec x, float parameter = 0) {
  return Activations<Math>::apply<kAct>(x, parameter);
}

}  // namespace lightop::LIGHTOP_ISA
