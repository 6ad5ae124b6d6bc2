// Float32 rows times a step of a slab that has been expanded into the first-level cache. A tile of sums with a channel
// in each lane meets one broadcast value of each row after another.
#pragma once

#include "quant_gemm/cpu/slab.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

// The two have their positions in the same order, which may be any.
struct FloatStep {
  float values[kStepDepth];
};
struct ExpandedStep {
  Vec scaled[kStepDepth][kSlabVectors];
};

struct FloatTiles {
  static constexpr int kTileRows = 12 / kPairVectors;
  using Totals = Vec[kSlabVectors];

  template <int kRows>
  [[gnu::flatten]] static void multiply(const ExpandedStep& weights, const FloatStep* rows, Totals* totals) {
    for (int first = 0; first < kSlabVectors; first += kPairVectors) {
      Vec sums[kRows][kPairVectors] = {};
      for (int at = 0; at < kStepDepth; ++at) {
        Vec factors[kPairVectors];
        unrolled<kPairVectors>([&](auto v) { factors[v] = weights.scaled[at][first + v]; });
        unrolled<kRows>([&](auto r) {
          const Vec value = splat(rows[r].values[at]);
          unrolled<kPairVectors>([&](auto v) { multiply_add(sums[r][v], factors[v], value); });
        });
      }
      unrolled<kRows>([&](auto r) { unrolled<kPairVectors>([&](auto v) { totals[r][first + v] += sums[r][v]; }); });
    }
  }
};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
