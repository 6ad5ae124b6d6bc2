// A block of int8 or float32 rows times a slab of 4-bit weights.
//
// A step of the slab is transposed while still packed, so that each lane holds a channel, as it does in the records.
// Nibbles are expanded in registers for each tile of rows. A tile sums a run of 32 positions, which never crosses a
// group, and adds it to the totals with the group's scale. The zero point is taken off exactly, before any rounding,
// so it cannot cancel against the sum.
#include <numeric>

#include "quant_gemm/slab.h"

namespace lightop::LIGHTOP_ISA {
namespace {

constexpr int kRunDepth = 32, kStepRuns = kStepDepth / kRunDepth, kRunWords = kLineWords / kStepRuns;
// Float32 holds the sum of this many steps of int8 values times differences of up to 16.
constexpr int64_t kExactSteps = (1 << 24) / (128 * 16) / kStepDepth;

// One step of a slab.
struct Weights {
  Ints words[kRunWords][kStepRuns][kSlabVectors];
  Vec scales[kStepRuns][kSlabVectors];
  Ints zeros[kStepRuns][kSlabVectors];
};

using Totals = Vec[kSlabVectors];

struct ByteRows {
  static constexpr int kTileRows = kLanes == 16 ? 12 : 8;

  struct Step {
    int8_t values[kStepDepth];
    int32_t run_sums[kStepRuns];
  };

  static void store_step(const void* values, void* target) {
    Step& step = *static_cast<Step*>(target);
    std::memcpy(step.values, values, kStepDepth);
    for (int run = 0; run < kStepRuns; ++run) {
      step.run_sums[run] = std::accumulate(step.values + run * kRunDepth, step.values + (run + 1) * kRunDepth, 0);
    }
  }

  template <int kRows>
  LIGHTOP_INLINE static void multiply_run(const Weights& weights, int run, int v, const Step* rows, Totals* totals) {
    Halves sums[kRows] = {};  // of 16 products each, which is at most 16 * 15 * 128
    unrolled<kRunWords>([&](auto word) {
      unrolled<2>([&](auto nibble) {
        const Ints factors = weights.words[word][run][v] >> 4 * nibble() & 0x0F0F0F0F;
        const int at = run * kRunDepth + nibble() * kRunDepth / 2 + word() * 4;
        unrolled<kRows>([&](auto r) { sums[r] += dot_of_bytes(factors, splat_word(rows[r].values + at)); });
      });
    });
    unrolled<kRows>([&](auto r) {
      const Ints offset = dot_of_halves(weights.zeros[run][v], splat_word(rows[r].run_sums + run));
      const Ints sum = dot_of_halves((Ints)sums[r], (Ints)(Halves{} + 1)) - offset;
      totals[r][v] += weights.scales[run][v] * __builtin_convertvector(sum, Vec);
    });
  }
};

struct FloatRows {
  static constexpr int kTileRows = kLanes == 16 ? 12 : 8;

  struct Step {
    float values[kStepDepth];
  };

  static void store_step(const void* values, void* target) { std::memcpy(target, values, sizeof(Step)); }

  template <int kRows>
  LIGHTOP_INLINE static void multiply_run(const Weights& weights, int run, int v, const Step* rows, Totals* totals) {
    Vec sums[kRows] = {};
    for (int word = 0; word < kRunWords; ++word) {
      unrolled<8>([&](auto nibble) {
        const Ints stored = weights.words[word][run][v] >> 4 * nibble() & 15;
        const Vec factors = __builtin_convertvector(stored - weights.zeros[run][v], Vec);
        const int at = run * kRunDepth + nibble() % 2 * kRunDepth / 2 + word * 4 + nibble() / 2;
        unrolled<kRows>([&](auto r) { multiply_add(sums[r], factors, splat(rows[r].values[at])); });
      });
    }
    unrolled<kRows>([&](auto r) { totals[r][v] += weights.scales[run][v] * sums[r]; });
  }
};

template <class Rows, int kRows>
[[gnu::flatten]] void multiply_tile(const Weights& weights, const typename Rows::Step* rows, Totals* totals) {
  for (int run = 0; run < kStepRuns; ++run) {
    for (int v = 0; v < kSlabVectors; ++v) Rows::template multiply_run<kRows>(weights, run, v, rows, totals);
  }
}

LIGHTOP_INLINE void load_records(const Experts& experts, const uint8_t* first, int64_t step, Weights& weights) {
  for (int run = 0; run < kStepRuns; ++run) {
    const int64_t group = experts.group_size ? (step * kStepDepth + run * kRunDepth) / experts.group_size : 0;
    const uint8_t* record = first + group * experts.record_bytes();
    const uint8_t* zeros = record + kSlabChannels * float_bytes(experts.scale_dtype);
    for (int v = 0; v < kSlabVectors; ++v) {
      weights.scales[run][v] = experts.group_size ? scales_of(record, experts.scale_dtype, v) : splat(1);
      for (int lane = 0; lane < kLanes; ++lane)
        weights.zeros[run][v][lane] = experts.has_zero_points ? zeros[v * kLanes + lane] : kNibbleOffset;
    }
  }
}

template <class Rows>
void multiply(const Matrix& matrix, int64_t slab, const void* block, int rows, SlabSums& sums) {
  const int8_t* packed = matrix.values + slab * kSlabChannels * matrix.channel_stride;
  const uint8_t* records = first_record(matrix, slab);
  sum_in_parts<Vec>(matrix, slab, rows, kExactSteps, sums, [&](int64_t first, int64_t end, Totals* totals) {
    for (int64_t step = first; step < end; ++step) {
      Weights weights;
      transpose_lines(packed + step * kSlabChannels * kLineBytes, kLineBytes,
                      reinterpret_cast<Ints(*)[kSlabVectors]>(weights.words));
      load_records(*matrix.experts, records, step, weights);
      const auto* values = static_cast<const typename Rows::Step*>(block) + step * rows;
      for_each_row_tile<Rows::kTileRows>(
          rows, [&](int row, auto size) { multiply_tile<Rows, size()>(weights, values + row, totals + row); });
    }
  });
}

}  // namespace

const Form kW4A8{sizeof(ByteRows::Step), ByteRows::store_step, multiply<ByteRows>};
const Form kW4A16{sizeof(FloatRows::Step), FloatRows::store_step, multiply<FloatRows>};

}  // namespace lightop::LIGHTOP_ISA
