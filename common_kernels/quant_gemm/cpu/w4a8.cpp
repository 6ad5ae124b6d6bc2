// A block of int8 rows times a slab of 4-bit weights.
//
// A step of the slab is transposed while still packed, so that each lane holds a channel, as it does in the records.
// Each tile of rows splits the nibbles in registers, and sums a group's part of the step as integers. So does the zero
// point come off, and nothing is rounded until that sum is added to the totals with its scale. VNNI therefore changes
// no bit of the result.
#include <numeric>

#include "quant_gemm/cpu/four_bit_slab.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

struct Step {
  int8_t values[kStepDepth];
  // A binary tree: if the step has n groups, these begin at n. Each fits in 16 bits.
  int32_t negated_sums[2 * kStepRuns];
};

void store_step(const void* values, void* target) {
  Step& step = *static_cast<Step*>(target);
  std::memcpy(step.values, values, kStepDepth);
  int32_t* sums = step.negated_sums;
  for (int run = 0; run < kStepRuns; ++run) {
    sums[kStepRuns + run] = -std::accumulate(step.values + run * kRunDepth, step.values + (run + 1) * kRunDepth, 0);
  }
  for (int node = kStepRuns - 1; node > 0; --node) sums[node] = sums[2 * node] + sums[2 * node + 1];
}

using Totals = Vec[kSlabVectors];

struct Weights {
  const FourBitSlab& slab;
  Ints words[kLineWords][kSlabVectors];
};

// Calls body(quad, r, v, nibbles, values) for each four positions of a run, row, and vector of channels from `first`.
template <int kRows, class Body>
LIGHTOP_INLINE void for_each_quad(const Weights& weights, int first, const Step* rows, int run, Body body) {
  unrolled<2 * kRunWords>([&](auto quad) {
    Ints nibbles[kPairVectors];
    unrolled<kPairVectors>([&](auto v) {
      nibbles[v] = weights.words[quad() / 2 * kStepRuns + run][first + v] >> quad() % 2 * 4 & 0x0F0F0F0F;
    });
    unrolled<kRows>([&](auto r) {
      const Ints values = splat_word(rows[r].values + run * kRunDepth + position_of_nibble(quad() / 2 * 4, quad() % 2));
      unrolled<kPairVectors>([&](auto v) { body(quad, r, v, nibbles[v], values); });
    });
  });
}

template <bool kUsesVnni>
struct ByChannel {
  static constexpr int kTileRows = 10 / kPairVectors;

  template <int kRows>
  LIGHTOP_INLINE static void add_run(const Weights& weights, int first, const Step* rows, int run,
                                     Ints (&sums)[kRows][kPairVectors]) {
    if constexpr (kUsesVnni) {
      // A few sums alone would wait on their own latency, so the high nibbles then have their own.
      constexpr bool kHasTwoChains = kRows * kPairVectors <= 4;
      Ints others[kRows][kPairVectors] = {};
      for_each_quad<kRows>(weights, first, rows, run, [&](auto quad, auto r, auto v, Ints nibbles, Ints values) {
        add_dot_of_bytes(kHasTwoChains && quad() % 2 ? others[r][v] : sums[r][v], nibbles, values);
      });
      unrolled<kRows>([&](auto r) { unrolled<kPairVectors>([&](auto v) { sums[r][v] += others[r][v]; }); });
    } else {
      Halves halves[kRows][kPairVectors] = {};  // of 16 products each, which is at most 16 * 15 * 128
      for_each_quad<kRows>(weights, first, rows, run, [&](auto, auto r, auto v, Ints nibbles, Ints values) {
        add_in_place(halves[r][v], dot_of_bytes(nibbles, values));
      });
      unrolled<kRows>([&](auto r) {
        unrolled<kPairVectors>([&](auto v) { sums[r][v] += dot_of_halves((Ints)halves[r][v], (Ints)(Halves{} + 1)); });
      });
    }
  }

  template <int kRows>
  [[gnu::flatten]] static void multiply(const Weights& weights, const Step* rows, Totals* totals) {
    const FourBitSlab& slab = weights.slab;
    const int groups = slab.groups(), runs = kStepRuns >> groups / 2;
    for (int group = 0; group < groups; ++group) {
      for (int first = 0; first < kSlabVectors; first += kPairVectors) {
        Ints sums[kRows][kPairVectors];
        unrolled<kRows>([&](auto r) {
          const Ints negated_sum = splat_word(rows[r].negated_sums + groups + group);
          unrolled<kPairVectors>(
              [&](auto v) { sums[r][v] = dot_of_halves(slab.zeros[group][first + v], negated_sum); });
        });
        for (int run = group * runs; run < (group + 1) * runs; ++run) add_run<kRows>(weights, first, rows, run, sums);
        unrolled<kRows>([&](auto r) {
          unrolled<kPairVectors>([&](auto v) {
            totals[r][first + v] += slab.scales[group][first + v] * __builtin_convertvector(sums[r][v], Vec);
          });
        });
      }
    }
  }
};

template <bool kUsesVnni>
[[gnu::flatten]] void multiply(const Matrix& matrix, int64_t index, const void* block, int rows, SlabSums& sums) {
  FourBitSlab slab(matrix, index);
  Weights weights{slab, {}};
  const RowTiles<ByChannel<kUsesVnni>> tiles(rows);
  sum_in_parts<Vec>(matrix, index, rows, kExactSteps, sums, [&](int64_t step, int64_t end, Totals* totals) {
    for (; step < end; ++step) {
      slab.load_transposed(step, weights.words);
      tiles.multiply(weights, static_cast<const Step*>(block) + step * rows, totals);
    }
  });
}

}  // namespace

const Form kW4A8{sizeof(Step), store_step, multiply<false>}, kW4A8Vnni{sizeof(Step), store_step, multiply<kBuildsVnni>};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
