// Division in two instructions, of numbers below 2^31 by one that is known before a kernel starts.
#pragma once

#include "runtime/portable.h"

namespace lightop {

struct ShortDivisor {
  ShortDivisor() = default;
  explicit ShortDivisor(uint32_t positive) : value(positive), shift(31) {
    while (uint64_t{1} << (shift - 31) < positive) ++shift;
    multiplier = ceil_div(uint64_t{1} << shift, positive);
  }

  LIGHTOP_HOST_DEVICE uint32_t quotient(uint32_t dividend) const { return wide_product(dividend, multiplier) >> shift; }

  uint32_t value, shift, multiplier;
};

}  // namespace lightop
