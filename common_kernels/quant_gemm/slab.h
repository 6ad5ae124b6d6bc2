// What the CPU's forms share: a slab's weights with a channel in each lane, its records, and the walk along its depth.
#pragma once

#include "quant_gemm/cpu.h"
#include "simd/integer.h"
#include "simd/registers.h"
#include "simd/tile.h"
#include "simd/transpose.h"

namespace lightop::LIGHTOP_ISA {

constexpr int kSlabVectors = kSlabChannels / kLanes;
constexpr int kLineBytes = 64, kLineWords = kLineBytes / 4;

// From a line of each of the slab's channels, to each word of all of them.
LIGHTOP_INLINE void transpose_lines(const int8_t* first, int64_t pitch, Ints (*words)[kSlabVectors]) {
  for (int v = 0; v < kSlabVectors; ++v) {
    unrolled<kLineWords / 4>([&](auto quad) {
      for_each_transposed(first + v * kLanes * pitch + quad() * 16, pitch,
                          [&](int index, Ints column) { words[quad() * 4 + index][v] = column; });
    });
  }
}

LIGHTOP_INLINE const uint8_t* first_record(const Matrix& matrix, int64_t slab) {
  return matrix.records + slab * matrix.experts->groups() * matrix.experts->record_bytes();
}

// The `v`th vector of a record's scales, which may have any alignment.
LIGHTOP_INLINE Vec scales_of(const uint8_t* record, Dtype dtype, int v) {
  const WholeStep step{v * kLanes * float_bytes(dtype)};
  if (dtype == LIGHTOP_FLOAT32) return step.load(record);
  const Shorts stored = step.load<Shorts>(record);
  return dtype == LIGHTOP_FLOAT16 ? Float16::to_float(stored) : BFloat16::to_float(stored);
}

// Calls body(first, size) with a constant size, for tiles of at most kMost rows. They are nearly equal, since a tile
// of very few rows spends its time on expanding weights.
template <int kMost, class Body>
LIGHTOP_INLINE void for_each_row_tile(int rows, Body body) {
  const int tiles = ceil_div(rows, kMost), size = ceil_div(rows, tiles), full = rows - tiles * (size - 1);
  unrolled<kMost>([&](auto less_one) {
    constexpr int kSize = less_one() + 1;
    const int first = kSize == size ? 0 : kSize == size - 1 ? full * size : rows;
    const int end = kSize == size ? full * size : rows;
    for (int row = first; row < end; row += kSize) body(row, std::integral_constant<int, kSize>{});
  });
}

// Calls add(first_step, end_step, totals) for parts of the depth short enough for totals of type Total to be exact, and
// adds the parts in double. Scales that are per channel come last, so that integer sums are rounded only once.
template <class Total, class Add>
LIGHTOP_INLINE void sum_in_parts(const Matrix& matrix, int64_t slab, int rows, int64_t part_steps, SlabSums& sums,
                                 Add add) {
  const int64_t steps = ceil_div(matrix.depth, kStepDepth);
  double whole[kBlockRows][kSlabChannels];
  std::memset(whole, 0, rows * sizeof whole[0]);
  for (int64_t first = 0; first < steps; first += part_steps) {
    Total totals[kBlockRows][kSlabVectors];
    std::memset(totals, 0, rows * sizeof totals[0]);
    add(first, std::min(first + part_steps, steps), totals);
    for (int row = 0; row < rows; ++row) {
      std::decay_t<decltype(Total{}[0])> part[kSlabChannels];
      std::memcpy(part, totals[row], sizeof part);
      for (int channel = 0; channel < kSlabChannels; ++channel) whole[row][channel] += part[channel];
    }
  }
  float scales[kSlabChannels];
  const bool is_scaled = matrix.records && matrix.experts->group_size == 0;
  for (int v = 0; v < kSlabVectors; ++v) {
    const Vec scale = is_scaled ? scales_of(first_record(matrix, slab), matrix.experts->scale_dtype, v) : splat(1);
    WholeStep{v * kLanes}.store(scales, scale);
  }
  for (int row = 0; row < rows; ++row) {
    for (int channel = 0; channel < kSlabChannels; ++channel) {
      sums.rows[row][channel] = static_cast<float>(whole[row][channel]) * scales[channel];
    }
  }
}

}  // namespace lightop::LIGHTOP_ISA
