// Mean and variance in one pass, without cancellation.
#pragma once

#include "runtime/portable.h"

namespace lightop {

// Sums of (value - pivot) and of its square. While the pivot is near the mean, the variance that
// follows from them loses nothing, however far the values are from zero.
template <class Real>
struct Moments {
  Real pivot, sum, squares, count;

  // The same values about another pivot.
  LIGHTOP_HOST_DEVICE Moments about(Real new_pivot) const {
    const Real shift = new_pivot - pivot, new_sum = sum - count * shift;
    return {new_pivot, new_sum, squares - shift * (sum + new_sum), count};
  }

  LIGHTOP_HOST_DEVICE void add(const Moments& other) {
    const Moments aligned = other.about(pivot);
    sum += aligned.sum;
    squares += aligned.squares;
    count += aligned.count;
  }

  LIGHTOP_HOST_DEVICE Real mean(Real inverse_count) const { return pivot + sum * inverse_count; }

  // Rounding can leave the difference just below zero. A NaN stays a NaN.
  LIGHTOP_HOST_DEVICE Real variance(Real inverse_count) const {
    const Real offset = sum * inverse_count, difference = squares * inverse_count - offset * offset;
    return difference < 0 ? 0 : difference;
  }
};

}  // namespace lightop
