// A chunk of one row, for the kernels that stream rows of any width and alignment.
//
// Chunks are aligned in a dense tensor, not in the row. So odd widths keep whole loads and stores, and one Philox block
// to a chunk, and only a row's first and last chunks are partial.
#pragma once

#include <numeric>

#include "gpu/dropout.cuh"
#include "gpu/matrix.cuh"

namespace lightop::gpu {

struct RowChunk {
  static constexpr int kSize = philox::kFields;
  using Values = Chunk<kSize>;

  // After how many rows the chunks begin at the same columns again.
  static int period(int64_t width) { return kSize / std::gcd(width, int64_t{kSize}); }
  // The most that any row has.
  static int64_t count(int64_t width) { return ceil_div(width + kSize - kSize / period(width), kSize); }

  LIGHTOP_DEVICE RowChunk(int64_t row, int64_t index, int64_t width)
      : row(row), column(index * kSize - (row * width & kSize - 1)), elements(elements_within<kSize>(column, width)) {}

  LIGHTOP_DEVICE Values load(const Matrix& matrix) const {
    return unpack(load_some<kSize>(matrix.address(row, column), matrix.dtype, elements), matrix.dtype);
  }
  LIGHTOP_DEVICE Values load(const Vector& vector, float neutral) const {
    return vector.unpack_or(neutral, vector.load<kSize>(column, elements));
  }
  // Does nothing for an absent matrix.
  LIGHTOP_DEVICE void store(const Matrix& matrix, const Values& values) const {
    if (matrix) store_some(matrix.address(row, column), matrix.dtype, elements, pack(values, matrix.dtype));
  }
  LIGHTOP_DEVICE void drop(const Dropout& dropout, const GlobalRows& global, Values& values) const {
    unaligned_mask(global.first_element(row) + column, dropout.seed()).apply(dropout, values);
  }

  int64_t row, column;
  ElementSet elements;
};

}  // namespace lightop::gpu
