// The masks of runtime/dropout.h, a tile at a time.
#pragma once

#include "runtime/dropout.h"
#include "simd/tile.h"

namespace lightop::LIGHTOP_ISA {

constexpr int kBlocksPerVector = kLanes / 4;

#ifdef __x86_64__
// A vector holds whole Philox blocks. The hardware multiplies just the even words, as a round does, and
// the fields come out in element order.
inline void philox_fields(uint64_t first_block, int64_t blocks, uint64_t seed, uint16_t* fields) {
  using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
  auto per_block = [](uint64_t low, uint64_t high) {
    Longs v;
    for (int i = 0; i < kBlocksPerVector; ++i) v[2 * i] = low, v[2 * i + 1] = high;
    return v;
  };
  auto reversed_products = [](Longs a, Longs b) {
    constexpr int kReverse = _MM_SHUFFLE(0, 1, 2, 3);
#if defined(__AVX512F__)
    const __m512i products = _mm512_maskz_mul_epu32(0xFF, (__m512i)a, (__m512i)b);
    return (Longs)_mm512_maskz_shuffle_epi32(0xFFFF, products, static_cast<_MM_PERM_ENUM>(kReverse));
#elif defined(__AVX2__)
    return (Longs)_mm256_shuffle_epi32(_mm256_mul_epu32((__m256i)a, (__m256i)b), kReverse);
#else
    return (Longs)_mm_shuffle_epi32(_mm_mul_epu32((__m128i)a, (__m128i)b), kReverse);
#endif
  };

  const Longs multipliers = per_block(philox::kMultiplier0, philox::kMultiplier1);
  Longs counters = per_block(first_block, seed);
  for (int i = 0; i < kBlocksPerVector; ++i) counters[2 * i] += i;
  for (int64_t block = 0; block < blocks; block += kBlocksPerVector) {
    Longs state = counters;
#pragma GCC unroll 8
    for (int round = 0; round < philox::kRounds; ++round) {
      const Longs key = per_block(round * philox::kKeyStep0, round * philox::kKeyStep1);
      state = reversed_products(state, multipliers) ^ (state >> 32 ^ key);
    }
    std::memcpy(fields + block * philox::kFields, &state, sizeof state);
    counters += per_block(kBlocksPerVector, 0);
  }
}
#else
inline void philox_fields(uint64_t first_block, int64_t blocks, uint64_t seed, uint16_t* fields) {
  for (int64_t i = 0; i < blocks; ++i) {
    const philox::Block block = philox::block(first_block + i, seed);
    std::memcpy(fields + i * philox::kFields, &block, sizeof block);
  }
}
#endif

// What each of `count` elements, from global index `first` on, is multiplied by. At most one tile.
inline void dropout_multipliers(const Dropout& dropout, uint64_t first, int64_t count, float* multipliers) {
  alignas(64) uint16_t fields[kTileWidth + (1 + kBlocksPerVector) * philox::kFields];
  const int skipped = first % philox::kFields;
  philox_fields(first / philox::kFields, ceil_div(skipped + count, philox::kFields), dropout.seed(), fields);
  const uint16_t* own_fields = fields + skipped;
  const int32_t threshold = dropout.threshold;
  const Vec kept = splat(dropout.kept_scale);
  for_each_step(count, [=](auto s) {
    s.store(multipliers, (Ints)widen(s.template load<Shorts>(own_fields)) < threshold ? Vec{} : kept);
  });
}

}  // namespace lightop::LIGHTOP_ISA
