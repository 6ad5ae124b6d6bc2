// Parameter gradients. A kernel's blocks each leave one float32 row of partial sums, and a second launch
// adds those rows in a fixed order. Atomics would save that launch and lose repeatability.
#pragma once

#include <initializer_list>

#include "gpu/matrix.cuh"

namespace lightop::gpu {

struct ColumnSum {
  ColumnSum() = default;
  // Room for `max_rows` partial rows, if `output` is present.
  ColumnSum(const Tensor& output, int64_t max_rows, Launch& launch)
      : partials(output ? launch.take<float>(max_rows * pitch(output.size(0))) : nullptr),
        output(dense_matrix(output)) {}

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(output); }

  // Partial rows are padded for 16-byte accesses.
  template <class Int>
  LIGHTOP_HOST_DEVICE static Int pitch(Int width) {
    return (width + 3) & ~3;
  }

  LIGHTOP_DEVICE float& partial(int64_t row, int64_t column, int64_t width) const {
    return partials[row * pitch(width) + column];
  }

  float* partials = nullptr;
  Matrix output;
};

constexpr int kMaxColumnSums = 3;

// Writes each present sum's output from its first `rows` partial rows.
void finish_column_sums(std::initializer_list<ColumnSum> sums, int64_t rows, int64_t width, const Launch& launch);

}  // namespace lightop::gpu
