// Conversions between float32 vectors and the 16-bit formats. All round to nearest, ties to even.
#pragma once

#include "simd/vec.h"

namespace lightop::LIGHTOP_ISA {

struct BFloat16 {
  LIGHTOP_INLINE static Vec to_float(Shorts v) { return (Vec)(widen(v) << 16); }

  LIGHTOP_INLINE static Shorts from_float(Vec v) {
    constexpr uint32_t kNan = 0x7FC0;
    const Words bits = (Words)v, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return narrow(v == v ? rounded : Words{} + kNan);
  }
};

struct Float16 {
#if defined(__AVX512F__)
  LIGHTOP_INLINE static Vec to_float(Shorts v) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)v); }
  LIGHTOP_INLINE static Shorts from_float(Vec v) {
    return (Shorts)_mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT);
  }
#elif defined(__AVX2__)
  LIGHTOP_INLINE static Vec to_float(Shorts v) { return _mm256_cvtph_ps((__m128i)v); }
  LIGHTOP_INLINE static Shorts from_float(Vec v) { return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#else
  static constexpr int kDroppedBits = 23 - 10;
  static constexpr int32_t kRebias = (127 - 15) << 23;
  static constexpr int32_t kSmallestNormal = 0x0400, kInfinity = 0x7C00, kNan = 0x7E00;

  LIGHTOP_INLINE static Vec to_float(Shorts v) {
    const Words bits = widen(v);
    const Ints magnitude = (Ints)(bits & 0x7FFF), normal = (magnitude << kDroppedBits) + kRebias;
    const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
    const Ints result = magnitude < kSmallestNormal ? subnormal : magnitude < kInfinity ? normal : normal + kRebias;
    return (Vec)((Words)result | (bits & 0x8000) << 16);
  }

  LIGHTOP_INLINE static Shorts from_float(Vec v) {
    const Words bits = (Words)v & 0x7FFFFFFF;
    const Vec magnitude = (Vec)bits;
    const Words normal = (bits - kRebias + 0xFFF + (bits >> kDroppedBits & 1)) >> kDroppedBits;
    // The last place of 0.5 is 2^-24, the unit of subnormals, so the addition does the rounding.
    const Words subnormal = (Words)(magnitude + 0.5f) - (Words)splat(0.5f);
    const Words overflow = v == v ? Words{} + kInfinity : Words{} + kNan;
    const Words result = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : overflow;
    return narrow(result | ((Words)v >> 16 & 0x8000));
  }
#endif
};

}  // namespace lightop::LIGHTOP_ISA
