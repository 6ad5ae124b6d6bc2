// What the CPU's forms share: a slab's weights with a channel in each lane, its records, and the walk along its depth.
#pragma once

#include <array>

#include "quant_gemm/cpu/kernels.h"
#include "quant_gemm/rounding.h"
#include "simd/integer.h"
#include "simd/registers.h"
#include "simd/tile.h"
#include "simd/transpose.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

constexpr int kSlabVectors = kSlabChannels / kLanes;
// Each broadcast value then serves two vectors of channels, where a slab has two.
constexpr int kPairVectors = std::min(kSlabVectors, 2);
constexpr int kLineBytes = 64, kLineWords = kLineBytes / 4;

// From a line of each of the slab's channels, to each word of all of them.
[[gnu::flatten]] LIGHTOP_INLINE void transpose_lines(const int8_t* first, int64_t pitch, Ints (*words)[kSlabVectors]) {
  for (int v = 0; v < kSlabVectors; ++v) {
    unrolled<kLineWords / 4>([&](auto quad) {
      for_each_transposed(first + v * kLanes * pitch + quad() * 16, pitch,
                          [&](int index, Ints column) { words[quad() * 4 + index][v] = column; });
    });
  }
}

// It may point anywhere, since fetching ahead never faults. GCC drops a lambda that does nothing else.
LIGHTOP_INLINE void fetch_ahead(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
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

// Of the FP8 in each word's low byte. A subnormal, read as if it had a leading 1, is worth less by the second term.
LIGHTOP_INLINE Vec fp8_values(Words words) {
  const Vec normal = (Vec)(((words & 0x7F) << kFp8DroppedBits) + (kFp8Rebias << 23));
  return (Vec)((Words)smaller(normal, 2 * normal - kSmallestNormalFp8) | (words & 0x80) << 24);
}

// Cuts a block's rows into tiles for Kernel::multiply<rows>, of at most Kernel::kTileRows. They are nearly equal, since
// a tile of very few rows spends its time on fetching weights.
template <class Kernel>
class RowTiles {
 public:
  explicit RowTiles(int rows) : rows_(rows) {
    static constexpr auto kFunctions = functions(std::make_integer_sequence<int, Kernel::kTileRows>{});
    const int count = ceil_div(rows, Kernel::kTileRows);
    size_ = ceil_div(rows, count);
    end_of_full_ = (rows - count * (size_ - 1)) * size_;
    full_ = kFunctions[size_ - 1], short_ = kFunctions[std::max(size_ - 2, 0)];
  }

  template <class Weights, class Step, class Totals>
  LIGHTOP_INLINE void multiply(const Weights& weights, const Step* rows, Totals* totals) const {
    int row = 0;
    for (; row < end_of_full_; row += size_) full_(weights, rows + row, totals + row);
    for (; row < rows_; row += size_ - 1) short_(weights, rows + row, totals + row);
  }

 private:
  using Function = decltype(&Kernel::template multiply<1>);

  template <int... kIndices>
  static constexpr std::array<Function, sizeof...(kIndices)> functions(std::integer_sequence<int, kIndices...>) {
    return {Kernel::template multiply<kIndices + 1>...};
  }

  int rows_, size_, end_of_full_;
  Function full_, short_;
};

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

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
