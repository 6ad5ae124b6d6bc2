// The masks of runtime/dropout.h, a chunk at a time.
#pragma once

#include "gpu/chunk.cuh"
#include "runtime/dropout.h"

namespace lightop::gpu {

// The random fields of a chunk's elements, two to a word.
template <int kSize>
struct MaskChunk {
  uint32_t words[kSize / 2];

  // Compares in the top half of a word, where the other field cannot change the outcome.
  LIGHTOP_DEVICE bool keeps(int i, const Dropout& dropout) const {
    const uint32_t field = i % 2 ? words[i / 2] : words[i / 2] << 16;
    return field >= dropout.threshold << 16;
  }

  LIGHTOP_DEVICE float multiplier(int i, const Dropout& dropout) const {
    return keeps(i, dropout) ? dropout.kept_scale : 0.f;
  }

  LIGHTOP_DEVICE void apply(const Dropout& dropout, Chunk<kSize>& chunk) const {
    unrolled<kSize>([&](int i) { chunk[i] *= multiplier(i, dropout); });
  }
};

// The mask of the elements from global index position * kSize on.
template <int kSize>
LIGHTOP_DEVICE MaskChunk<kSize> aligned_mask(uint64_t position, uint64_t seed) {
  const philox::Block block = philox::block(position / (philox::kFields / kSize), seed);
  const uint32_t* words = block.words;
  if constexpr (kSize == philox::kFields) {
    return {{words[0], words[1], words[2], words[3]}};
  } else {
    static_assert(2 * kSize == philox::kFields);
    const bool upper_half = position & 1;
    return {{upper_half ? words[2] : words[0], upper_half ? words[3] : words[1]}};
  }
}

// `first` is the global index of the chunk's first element, and a multiple of its size.
template <int kSize>
LIGHTOP_DEVICE void apply_dropout(const Dropout& dropout, uint64_t first, uint64_t seed, Chunk<kSize>& chunk) {
  if constexpr (kSize == 1) {
    chunk[0] *= dropout.multiplier(first, seed);
  } else {
    aligned_mask<kSize>(first / kSize, seed).apply(dropout, chunk);
  }
}

LIGHTOP_DEVICE MaskChunk<philox::kFields> unaligned_mask(uint64_t first, uint64_t seed) {
  const int skipped = first % philox::kFields;
  auto mask = aligned_mask<philox::kFields>(first / philox::kFields, seed);
  if (skipped == 0) return mask;
  auto next = aligned_mask<philox::kFields>(first / philox::kFields + 1, seed);
  for (int step = 0; step < skipped; ++step) {
    unrolled<3>([&](int i) { mask.words[i] = __funnelshift_r(mask.words[i], mask.words[i + 1], 16); });
    mask.words[3] = __funnelshift_r(mask.words[3], next.words[0], 16);
    unrolled<3>([&](int i) { next.words[i] = __funnelshift_r(next.words[i], next.words[i + 1], 16); });
    next.words[3] >>= 16;
  }
  return mask;
}

}  // namespace lightop::gpu
