#pragma once

#include "cuda_language.h"

namespace emulator {

// Errs by up to `places` units in the last place, as the hardware may. Powers of two stay exact.
inline float approximately(double exact, int places) {
  const uint32_t bits = __float_as_uint(exact);
  if (std::fpclassify(__uint_as_float(bits)) == FP_SUBNORMAL) return 0;
  if (!std::isfinite(exact) || (bits & 0x7FFFFF) == 0) return exact;
  const bool rounded_down = std::abs(__uint_as_float(bits)) <= std::abs(exact);
  const uint32_t below = bits - !rounded_down, choice = (bits * 0x9E3779B9u >> 16) % (2 * places);
  return __uint_as_float(below + 1 - places + choice);
}

}  // namespace emulator
