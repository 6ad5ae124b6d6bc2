// What the CPU and GPU kernels of the row norms agree on.
#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/portable.h"

namespace lightop::row_norm {

// rstd = max(variance + eps, least) ** -0.5. A norm to unit length takes the sum of squares for the variance, and is
// the only one that may have a least value.
struct Scaling {
  template <class Args>
  Scaling(const Args& args, int64_t width)
      : inverse_width(args.unit_length ? 1 : 1.0 / std::max<int64_t>(width, 1)),
        least(args.min_length * args.min_length),
        // A little under, since an approximate root made the saved one.
        clamped_rstd(least > 0 ? 0.999999f / std::sqrt(least) : INFINITY) {}

  // A NaN stays.
  LIGHTOP_HOST_DEVICE float clamped(float variance) const { return variance < least ? least : variance; }
  // mean(g * n), which is no part of the gradient where the variance was clamped.
  LIGHTOP_HOST_DEVICE float projection(float sum_gn, float rstd) const {
    return rstd > clamped_rstd ? 0 : sum_gn * inverse_width;
  }

  float inverse_width, least, clamped_rstd;
};

}  // namespace lightop::row_norm
