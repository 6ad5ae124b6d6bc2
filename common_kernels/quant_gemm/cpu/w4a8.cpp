// A block of int8 rows times a slab of 4-bit weights.
//
// A step of the slab is transposed while still packed, so that each lane holds a channel, as it does in the records.
// Each tile of rows splits the nibbles in registers and sums a run in 16 bits, which they are too small to saturate.
// The zero point comes off as an integer, so nothing is rounded until the run is added to the totals with its scale.
#include <numeric>

#include "quant_gemm/cpu/four_bit_slab.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

struct Step {
  int8_t values[kStepDepth];
  int32_t run_sums[kStepRuns];
};

void store_step(const void* values, void* target) {
  Step& step = *static_cast<Step*>(target);
  std::memcpy(step.values, values, kStepDepth);
  for (int run = 0; run < kStepRuns; ++run) {
    step.run_sums[run] = std::accumulate(step.values + run * kRunDepth, step.values + (run + 1) * kRunDepth, 0);
  }
}

using Totals = Vec[kSlabVectors];

struct ByChannel {
  static constexpr int kTileRows = 10 / kPairVectors;

  struct Weights {
    const FourBitSlab& slab;
    Ints words[kLineWords][kSlabVectors];
  };

  template <int kRows>
  [[gnu::flatten]] static void multiply(const Weights& weights, const Step* rows, Totals* totals) {
    const FourBitSlab& slab = weights.slab;
    for (int run = 0; run < kStepRuns; ++run) {
      for (int first = 0; first < kSlabVectors; first += kPairVectors) {
        Halves sums[kRows][kPairVectors] = {};  // of 16 products each, which is at most 16 * 15 * 128
        unrolled<2 * kRunWords>([&](auto quad) {
          Ints factors[kPairVectors];
          unrolled<kPairVectors>([&](auto v) {
            const Ints word = weights.words[quad() % kRunWords * kStepRuns + run][first + v];
            factors[v] = word >> quad() / kRunWords * 4 & 0x0F0F0F0F;
          });
          unrolled<kRows>([&](auto r) {
            const Ints values = splat_word(rows[r].values + run * kRunDepth + quad() * 4);
            unrolled<kPairVectors>([&](auto v) { add_in_place(sums[r][v], dot_of_bytes(factors[v], values)); });
          });
        });
        unrolled<kRows>([&](auto r) {
          const Ints run_sum = splat_word(rows[r].run_sums + run);
          unrolled<kPairVectors>([&](auto v) {
            const Ints stored = dot_of_halves((Ints)sums[r][v], (Ints)(Halves{} + 1));
            const Ints sum = stored - dot_of_halves(slab.zeros[run][first + v], run_sum);
            totals[r][first + v] += slab.scales[run][first + v] * __builtin_convertvector(sum, Vec);
          });
        });
      }
    }
  }
};

[[gnu::flatten]] void multiply(const Matrix& matrix, int64_t index, const void* block, int rows, SlabSums& sums) {
  FourBitSlab slab(matrix, index);
  ByChannel::Weights weights{slab, {}};
  const RowTiles<ByChannel> tiles(rows);
  sum_in_parts<Vec>(matrix, index, rows, kExactSteps, sums, [&](int64_t step, int64_t end, Totals* totals) {
    for (; step < end; ++step) {
      transpose_lines(slab.load(step), kLineBytes, weights.words);
      tiles.multiply(weights, static_cast<const Step*>(block) + step * rows, totals);
    }
  });
}

}  // namespace

const Form kW4A8{sizeof(Step), store_step, multiply};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
