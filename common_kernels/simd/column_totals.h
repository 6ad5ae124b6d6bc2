// Sums down the columns of many rows.
#pragma once

#include <algorithm>

#include "simd/tile.h"

namespace lightop::LIGHTOP_ISA {

// A few rows at a time are added in float32 and those sums in double, so that the error does not grow with
// the number of rows. It holds at most a short tile of columns.
class ColumnTotals {
 public:
  explicit ColumnTotals(int64_t width) : width_(width) {
    std::fill_n(recent_.values, width, 0.f);
    std::fill_n(earlier_, width, 0.0);
  }

  // The array to add the next row into.
  float* next_row() {
    if (++rows_ % kRecentRows != 0) return recent_.values;
    for (int64_t i = 0; i < width_; ++i) earlier_[i] += recent_.values[i];
    std::fill_n(recent_.values, width_, 0.f);
    return recent_.values;
  }

  double operator[](int64_t column) const { return earlier_[column] + recent_.values[column]; }

  // Ends the sum. Total i is of columns i, i + period and so on, where `period` divides the width.
  const double* folded(int64_t period) {
    for (int64_t i = 0; i < width_; ++i) earlier_[i] += recent_.values[i];
    for (int64_t first = period; first < width_; first += period) {
      for (int64_t i = 0; i < period; ++i) earlier_[i] += earlier_[first + i];
    }
    return earlier_;
  }

 private:
  static constexpr int64_t kRecentRows = 32;

  int64_t width_, rows_ = 0;
  ShortTileBuffer recent_;
  double earlier_[kShortTileWidth];
};

}  // namespace lightop::LIGHTOP_ISA
