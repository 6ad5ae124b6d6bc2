// Turns rows of 32-bit words into vectors with a row in each lane.
#pragma once

#include "simd/vec.h"

namespace lightop::LIGHTOP_ISA {

// Four words from each of the rows 0, 4, 8 and so on.
LIGHTOP_INLINE Ints quads_of_rows(const int8_t* first, int64_t pitch) {
#ifdef __AVX2__
  const auto quad = [=](int row) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(first + row * pitch)); };
#ifdef __AVX512F__
  return (Ints)_mm512_maskz_inserti32x8(0xFFFF, _mm512_castsi256_si512(_mm256_set_m128i(quad(4), quad(0))),
                                        _mm256_set_m128i(quad(12), quad(8)), 1);
#else
  return (Ints)_mm256_set_m128i(quad(4), quad(0));
#endif
#else
  static_cast<void>(pitch);
  return WholeStep{0}.load<Ints>(first);
#endif
}

// Within each four lanes, picks from a's as 0 to 3 and from b's as 4 to 7.
template <int... kPicks>
LIGHTOP_INLINE Ints pick_within_quads(Ints a, Ints b) {
  constexpr int kPattern[] = {kPicks...};
  Ints lanes{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = lane / 4 * 4 + kPattern[lane % 4] % 4 + kPattern[lane % 4] / 4 * kLanes;
  }
  return __builtin_shuffle(a, b, lanes);
}

// Calls body(index, words) for each of four consecutive words of kLanes rows, which are `pitch` bytes apart.
template <class Body>
LIGHTOP_INLINE void for_each_transposed(const int8_t* first, int64_t pitch, Body body) {
  const Ints a = quads_of_rows(first, pitch), b = quads_of_rows(first + pitch, pitch);
  const Ints c = quads_of_rows(first + 2 * pitch, pitch), d = quads_of_rows(first + 3 * pitch, pitch);
  const Ints ab_low = pick_within_quads<0, 4, 1, 5>(a, b), ab_high = pick_within_quads<2, 6, 3, 7>(a, b);
  const Ints cd_low = pick_within_quads<0, 4, 1, 5>(c, d), cd_high = pick_within_quads<2, 6, 3, 7>(c, d);
  body(0, pick_within_quads<0, 1, 4, 5>(ab_low, cd_low));
  body(1, pick_within_quads<2, 3, 6, 7>(ab_low, cd_low));
  body(2, pick_within_quads<0, 1, 4, 5>(ab_high, cd_high));
  body(3, pick_within_quads<2, 3, 6, 7>(ab_high, cd_high));
}

}  // namespace lightop::LIGHTOP_ISA
