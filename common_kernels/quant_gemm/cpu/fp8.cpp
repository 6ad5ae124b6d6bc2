// A block of FP8 rows times a slab of FP8 weights. No CPU multiplies those, so both are held as float32.
#include "quant_gemm/cpu/float_tiles.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

constexpr int64_t kPartSteps = 64;

void store_step(const void* values, void* target) { std::memcpy(target, values, sizeof(FloatStep)); }

// Scales that are per channel are left for sum_in_parts.
[[gnu::flatten]] void expand(const Matrix& matrix, int64_t slab, int64_t step, ExpandedStep& weights) {
  const Experts& experts = *matrix.experts;
  const int8_t* const first = matrix.values + slab * kSlabChannels * matrix.channel_stride + step * kStepDepth;
  Vec scales[kSlabVectors];
  for (int v = 0; v < kSlabVectors; ++v) {
    scales[v] = experts.group_size
                    ? scales_of(first_record(matrix, slab) + step * experts.record_bytes(), experts.scale_dtype, v)
                    : splat(1);
  }
  for (int at = 0; at < kStepDepth; at += kLineBytes) {
    Ints words[kLineWords][kSlabVectors];
    transpose_lines(first + at, matrix.channel_stride, words);
    for (int word = 0; word < kLineWords; ++word) {
      for (int v = 0; v < kSlabVectors; ++v) {
        unrolled<4>([&](auto byte) {
          weights.scaled[at + 4 * word + byte][v] = fp8_values((Words)words[word][v] >> 8 * byte()) * scales[v];
        });
      }
    }
  }
}

void multiply(const Matrix& matrix, int64_t slab, const void* block, int rows, SlabSums& sums) {
  const RowTiles<FloatTiles> tiles(rows);
  sum_in_parts<Vec>(matrix, slab, rows, kPartSteps, sums, [&](int64_t step, int64_t end, FloatTiles::Totals* totals) {
    for (ExpandedStep weights; step < end; ++step) {
      expand(matrix, slab, step, weights);
      tiles.multiply(weights, static_cast<const FloatStep*>(block) + step * rows, totals);
    }
  });
}

}  // namespace

const Form kFp8{sizeof(FloatStep), store_step, multiply};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
