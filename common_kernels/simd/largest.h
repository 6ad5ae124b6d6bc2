// The maximum of an array.
#pragma once

#include "simd/vec.h"

namespace lightop::LIGHTOP_ISA {

// At least `start`. Passes over NaN.
inline float largest(const float* values, int64_t count, float start) {
  Vec best = splat(start), other = best;
  // Two chains, since one would wait on its own latency.
  for_each_step(count, [&](auto s) {
    const Vec next = larger(other, s.without_padding(s.load(values), start));
    other = best, best = next;
  });
  return largest_of_lanes(larger(best, other));
}

}  // namespace lightop::LIGHTOP_ISA
