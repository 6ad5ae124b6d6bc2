// The vector type that CPU kernels are written in. Each kernel file is compiled once for each instruction
// set, into the namespace LIGHTOP_ISA.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define LIGHTOP_INLINE [[gnu::always_inline]] inline

namespace lightop::LIGHTOP_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

LIGHTOP_INLINE Vec splat(float value) { return value - Vec{}; }

// Each gives `kept` if either is a NaN. GCC does not find the instructions for itself.
LIGHTOP_INLINE Vec larger(Vec kept, Vec other) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, other, kept);
#elif defined(__AVX2__)
  return _mm256_max_ps(other, kept);
#elif defined(__x86_64__)
  return _mm_max_ps(other, kept);
#else
  return other > kept ? other : kept;
#endif
}

LIGHTOP_INLINE Vec smaller(Vec kept, Vec other) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xFFFF, other, kept);
#elif defined(__AVX2__)
  return _mm256_min_ps(other, kept);
#elif defined(__x86_64__)
  return _mm_min_ps(other, kept);
#else
  return other < kept ? other : kept;
#endif
}

template <class Combine>
LIGHTOP_INLINE float fold_lanes(Vec v, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int half = kLanes / 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) quads[i] = combine(quads[i], quads[i + half]);
  }
  const Quad pairs = combine(quads[0], Quad{quads[0][2], quads[0][3], quads[0][2], quads[0][3]});
  return combine(pairs[0], pairs[1]);
}

LIGHTOP_INLINE float sum_of_lanes(Vec v) {
  return fold_lanes(v, [](auto a, auto b) { return a + b; });
}

LIGHTOP_INLINE float largest_of_lanes(Vec v) {
  return fold_lanes(v, [](auto a, auto b) { return b > a ? b : a; });
}

// One vector's worth of an array, at some position. Loop bodies take either kind as `auto`.
struct WholeStep {
  int64_t at;

  template <class V = Vec, class T>
  LIGHTOP_INLINE V load(const T* array) const {
    V v;
    std::memcpy(&v, array + at, sizeof v);
    return v;
  }
  template <class T, class V>
  LIGHTOP_INLINE void store(T* array, V v) const {
    std::memcpy(array + at, &v, sizeof v);
  }
  LIGHTOP_INLINE Vec without_padding(Vec v, float = 0) const { return v; }
  LIGHTOP_INLINE WholeStep whole() const { return *this; }
};

// The array's last few elements. It loads zeros beyond them and touches no other memory.
struct TailStep {
  int64_t at;
  int count;

  template <class V = Vec, class T>
  LIGHTOP_INLINE V load(const T* array) const {
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps((1 << count) - 1, array + at);
    if constexpr (std::is_same_v<V, Shorts>) return (V)_mm256_maskz_loadu_epi16((1 << count) - 1, array + at);
#elif defined(__AVX2__)
    if constexpr (std::is_same_v<T, float>) return _mm256_maskload_ps(array + at, (__m256i)own_lanes());
#endif
    V v{};
    std::memcpy(&v, array + at, count * sizeof(T));
    return v;
  }
  template <class T, class V>
  LIGHTOP_INLINE void store(T* array, V v) const {
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<T, float>) return _mm512_mask_storeu_ps(array + at, (1 << count) - 1, v);
    if constexpr (std::is_same_v<V, Shorts>) return _mm256_mask_storeu_epi16(array + at, (1 << count) - 1, (__m256i)v);
#endif
    // In pieces of fixed sizes, which spares a call. AVX2's masked store is slow on AMD's processors.
    char* target = reinterpret_cast<char*>(array + at);
    const char* source = reinterpret_cast<const char*>(&v);
#pragma GCC unroll 4
    for (int piece = kLanes / 2; piece > 0; piece /= 2) {
      if (!(count & piece)) continue;
      std::memcpy(target, source, piece * sizeof(T));
      target += piece * sizeof(T), source += piece * sizeof(T);
    }
  }
  LIGHTOP_INLINE Vec without_padding(Vec v, float filler = 0) const { return own_lanes() ? v : splat(filler); }
  // For a buffer with room to spare. A load has to wait for a partial store, but is forwarded a whole one.
  LIGHTOP_INLINE WholeStep whole() const { return {at}; }

  LIGHTOP_INLINE Ints own_lanes() const {
    Ints lane_number;
    for (int lane = 0; lane < kLanes; ++lane) lane_number[lane] = lane;
    return lane_number < count;
  }
};

// Flattened, so that what `body` captures stays in registers.
template <class Body>
[[gnu::flatten]] LIGHTOP_INLINE void for_each_step(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(WholeStep{at});
  if (at < count) body(TailStep{at, static_cast<int>(count - at)});
}

struct SumPair {
  double first = 0, second = 0;
};

// Calls body(step, first, second), which adds into the two vectors, and returns their totals. Short runs
// are added in float32 and the runs in double, so that the error does not grow with the length.
template <class Body>
[[gnu::flatten]] LIGHTOP_INLINE SumPair sum_over_steps(int64_t count, Body body) {
  constexpr int64_t kRun = 64 * kLanes;
  SumPair totals;
  for (int64_t at = 0; at < count;) {
    // Two chains of each, since one would wait on its own latency.
    Vec first{}, second{}, other_first{}, other_second{};
    const int64_t end = count - at < kRun ? count : at + kRun;
    for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
      body(WholeStep{at}, first, second);
      body(WholeStep{at + kLanes}, other_first, other_second);
    }
    if (at + kLanes <= end) body(WholeStep{at}, first, second), at += kLanes;
    if (at < end) body(TailStep{at, static_cast<int>(end - at)}, other_first, other_second), at = end;
    totals.first += sum_of_lanes(first + other_first);
    totals.second += sum_of_lanes(second + other_second);
  }
  return totals;
}

LIGHTOP_INLINE Words widen(Shorts v) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)v);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Words);
#endif
}

// Each word must fit in 16 bits.
LIGHTOP_INLINE Shorts narrow(Words v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
#else
  return __builtin_convertvector(v, Shorts);
#endif
}

}  // namespace lightop::LIGHTOP_ISA
