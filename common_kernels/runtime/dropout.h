// The definition of lightop's dropout masks, for every device.
//
// Element i of a tensor, counted row-major in its global shape, takes the 16-bit field i % 8 of
// Philox4x32-7 at the counter (i / 8, seed), and is kept if that field is at least p * 2^16.
//
// The seed is part of the counter and the key is a constant, so the round keys are immediates and cost
// no registers. Seven rounds is the fewest that pass BigCrush (Salmon et al., SC 2011).
#pragma once

#include <cmath>

#include "runtime/rows.h"

namespace lightop {
namespace philox {

constexpr int kRounds = 7;
constexpr int kFields = 8;  // 16-bit fields in a block
constexpr uint32_t kMultiplier0 = 0xD2511F53, kMultiplier1 = 0xCD9E8D57;
constexpr uint32_t kKeyStep0 = 0x9E3779B9, kKeyStep1 = 0xBB67AE85;  // the key itself is zero

struct Block {
  uint32_t words[4];
};

LIGHTOP_HOST_DEVICE Block block(uint64_t index, uint64_t seed) {
  uint32_t c0 = index, c1 = index >> 32, c2 = seed, c3 = seed >> 32;
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#pragma unroll
#endif
  for (int round = 0; round < kRounds; ++round) {
    const uint64_t product0 = wide_product(c0, kMultiplier0), product1 = wide_product(c2, kMultiplier1);
    c0 = static_cast<uint32_t>(product1 >> 32) ^ c1 ^ (round * kKeyStep0);
    c1 = product1;
    c2 = static_cast<uint32_t>(product0 >> 32) ^ c3 ^ (round * kKeyStep1);
    c3 = product0;
  }
  return {{c0, c1, c2, c3}};
}

}  // namespace philox

struct Dropout {
  Dropout() = default;
  // A seed tensor, which is read on the device, takes precedence over the fixed seed.
  Dropout(float p, bool rescale, const Tensor& seed, int64_t fixed_seed)
      : active(p > 0),
        seed_words(seed.data<const int64_t>()),
        seed_stride(seed ? seed.stride(0) : 0),
        fixed_seed(fixed_seed) {
    const long dropped_levels = std::lround(p * kLevels);
    if (dropped_levels == kLevels) {
      kept_scale = 0;
    } else {
      threshold = dropped_levels;
      kept_scale = rescale ? 1 / (1 - p) : 1;
    }
  }

  LIGHTOP_HOST_DEVICE uint64_t seed() const {
    if (!active || !seed_words) return fixed_seed;
    return static_cast<uint32_t>(seed_words[0]) | static_cast<uint64_t>(seed_words[seed_stride]) << 32;
  }

  // What element `index` is multiplied by. Kernels make whole blocks at once where they can.
  LIGHTOP_HOST_DEVICE float multiplier(uint64_t index, uint64_t seed) const {
    const philox::Block block = philox::block(index / philox::kFields, seed);
    const uint32_t* words = block.words;
    const uint32_t word = index & 4 ? (index & 2 ? words[3] : words[2]) : (index & 2 ? words[1] : words[0]);
    return (index & 1 ? word >> 16 : word & 0xFFFF) >= threshold ? kept_scale : 0.f;
  }

  static constexpr int kLevels = 1 << 16;

  bool active = false;
  uint32_t threshold = 0;
  float kept_scale = 1;
  const int64_t* seed_words = nullptr;
  int64_t seed_stride = 0;
  uint64_t fixed_seed = 0;
};

// Where a tensor's rows lie in the whole distributed tensor that it is a shard of.
struct GlobalRows {
  GlobalRows(const Tensor& local, const lightop_context& context);

  RowIndexer first_element;  // of each local row, as a global row-major index
  bool is_shard;
  int64_t first_sample, rows_per_sample;  // a sample is a slice along axis 0
};

// Dropout, with a mask element for each element, or droppath, with one for each sample.
struct Masks {
  // A sample of a 1-D tensor is an element, unless the op works on `whole_rows`.
  template <class Args>
  Masks(const Args& args, const Tensor& activation, const lightop_context& context, bool whole_rows)
      : dropout(args.p, !args.droppath || args.scale_by_keep, args.seed, args.fixed_seed),
        drops_samples(dropout.active && args.droppath && (whole_rows || activation.rank() > 1)),
        drops_elements(dropout.active && !drops_samples),
        global(activation, context) {}

  LIGHTOP_HOST_DEVICE float sample_multiplier(int64_t sample, uint64_t seed) const {
    return dropout.multiplier(global.first_sample + sample, seed);
  }
  template <class Int>
  LIGHTOP_HOST_DEVICE float row_multiplier(Int row, uint64_t seed) const {
    return sample_multiplier(row / static_cast<Int>(global.rows_per_sample), seed);
  }

  Dropout dropout;
  bool drops_samples, drops_elements;
  GlobalRows global;
};

}  // namespace lightop
