// Products of narrow integers. A vector of any of them is passed as Ints.
#pragma once

#include "simd/vec.h"

namespace lightop::LIGHTOP_ISA {

using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Halves = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedHalves = uint16_t __attribute__((vector_size(4 * kLanes)));

LIGHTOP_INLINE Ints splat_word(const void* word) {
  int32_t value;
  std::memcpy(&value, word, sizeof value);
  return value + Ints{};
}

LIGHTOP_INLINE Ints load_unsigned_bytes(const uint8_t* bytes) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xFFFF, _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
#else
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

// Modulo 2^32.
LIGHTOP_INLINE uint32_t sum_of_lanes(Words v) {
  uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

// Every second signed byte, widened to 16 bits.
LIGHTOP_INLINE Ints odd_bytes(Ints v) { return (Ints)((Halves)v >> 8); }
LIGHTOP_INLINE Ints even_bytes(Ints v) { return odd_bytes((Ints)((UnsignedHalves)v << 8)); }

// Multiplies signed 16-bit values, and adds the two products of each word.
LIGHTOP_INLINE Ints dot_of_halves(Ints a, Ints b) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const auto low = [](Ints v) { return (Ints)((Words)v << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// Multiplies signed bytes, and adds the two products of each half. `small` must hold only 0 to 127, since x86 takes it
// as unsigned, and saturates.
LIGHTOP_INLINE Halves dot_of_bytes(Ints small, Ints b) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maddubs_epi16((__m512i)small, (__m512i)b);
#elif defined(__AVX2__)
  return (Halves)_mm256_maddubs_epi16((__m256i)small, (__m256i)b);
#else
  return ((Halves)small & 0xFF) * (Halves)even_bytes(b) + (Halves)odd_bytes(small) * (Halves)odd_bytes(b);
#endif
}

// VNNI extends both AVX2 and AVX-512 on some processors only. Its one instruction that is used here is written as
// assembly, so that those builds hold it without the compiler using it anywhere else.
#if defined(__AVX512F__)
#define LIGHTOP_VNNI_FEATURE "avx512vnni"
#define LIGHTOP_VPDPBUSD "vpdpbusd"
#elif defined(__AVX2__) && !defined(__clang__) && __GNUC__ >= 11
#define LIGHTOP_VNNI_FEATURE "avxvnni"
#define LIGHTOP_VPDPBUSD "%{vex%} vpdpbusd"
#endif

#ifdef LIGHTOP_VNNI_FEATURE
constexpr bool kBuildsVnni = true;
inline bool host_has_vnni() { return __builtin_cpu_supports(LIGHTOP_VNNI_FEATURE); }

// Adds the four products of each word's unsigned bytes and signed ones, modulo 2^32. Needs host_has_vnni().
LIGHTOP_INLINE void add_dot_of_bytes(Ints& sum, Ints unsigned_bytes, Ints signed_bytes) {
  Ints result = sum;
  asm volatile(LIGHTOP_VPDPBUSD " %2, %1, %0" : "+v"(result) : "v"(unsigned_bytes), "v"(signed_bytes));
  sum = result;
}
#else
constexpr bool kBuildsVnni = false;
inline bool host_has_vnni() { return false; }
void add_dot_of_bytes(Ints& sum, Ints unsigned_bytes, Ints signed_bytes);
#endif

}  // namespace lightop::LIGHTOP_ISA
