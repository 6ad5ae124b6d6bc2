// Turns rows of 32-bit words into vectors with a row in each lane.
#pragma once

#include <utility>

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

// The `index`th four words of an array, repeated.
LIGHTOP_INLINE Ints splat_quad(const void* quads, int64_t index) {
  return quads_of_rows(static_cast<const int8_t*>(quads) + 16 * index, 0);
}

template <int kA, int kB, int kC, int kD, int... kLane>
LIGHTOP_INLINE Ints pick_within_quads(Ints a, Ints b, std::integer_sequence<int, kLane...>) {
  constexpr int kPicks[] = {kA, kB, kC, kD};
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kLane / 4 * 4 + kPicks[kLane % 4] % 4 + kPicks[kLane % 4] / 4 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kLane / 4 * 4 + kPicks[kLane % 4] % 4 + kPicks[kLane % 4] / 4 * kLanes)...});
#endif
}

// Within each four lanes, picks from a's as 0 to 3 and from b's as 4 to 7.
template <int... kPicks>
LIGHTOP_INLINE Ints pick_within_quads(Ints a, Ints b) {
  return pick_within_quads<kPicks...>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Within each four lanes, calls body(index, words) with the word of that index from each of the four vectors.
template <class Body>
LIGHTOP_INLINE void transpose_quads(Ints a, Ints b, Ints c, Ints d, Body body) {
  const Ints ab_low = pick_within_quads<0, 4, 1, 5>(a, b), ab_high = pick_within_quads<2, 6, 3, 7>(a, b);
  const Ints cd_low = pick_within_quads<0, 4, 1, 5>(c, d), cd_high = pick_within_quads<2, 6, 3, 7>(c, d);
  body(0, pick_within_quads<0, 1, 4, 5>(ab_low, cd_low));
  body(1, pick_within_quads<2, 3, 6, 7>(ab_low, cd_low));
  body(2, pick_within_quads<0, 1, 4, 5>(ab_high, cd_high));
  body(3, pick_within_quads<2, 3, 6, 7>(ab_high, cd_high));
}

// Calls body(index, words) for each of four consecutive words of kLanes rows, which are `pitch` bytes apart.
template <class Body>
LIGHTOP_INLINE void for_each_transposed(const int8_t* first, int64_t pitch, Body body) {
  const auto from = [=](int row) { return quads_of_rows(first + row * pitch, pitch); };
  transpose_quads(from(0), from(1), from(2), from(3), body);
}

}  // namespace lightop::LIGHTOP_ISA
