// Probabilities with an exponent of their own. Over thousands of frames, float32 logarithms would be left with a digit
// or two after the point. These keep 24 bits at any size, and are added and multiplied without exp or log.
#pragma once

#include "gpu/chunk.cuh"
#include "gpu/ptx.cuh"

namespace lightop::lattice::gpu {

using namespace lightop::gpu;

constexpr float kLog2OfE = 1.442695041f, kLogOf2 = 0.6931471806f;

// mantissa * 2^exponent. The exponent is a whole number, or -inf for zero.
struct alignas(8) Wide {
  LIGHTOP_DEVICE static Wide zero() { return {1, -INFINITY}; }
  LIGHTOP_DEVICE static Wide one() { return {1, 0}; }
  LIGHTOP_DEVICE static Wide from_log2(float logarithm) {
    const float whole = floorf(logarithm);
    return {ptx::exp2(fmaxf(logarithm - whole, 0)), whole};
  }

  // In units of 2^unit, which is at least its own. Two zeros give a NaN distance, which fmaxf passes over.
  LIGHTOP_DEVICE float in_units(float unit) const {
    return mantissa * __uint_as_float(__float_as_uint(fmaxf(exponent - unit, -kBias) + (kWholeUnits + kBias)) << 23);
  }

  // With a mantissa from 1 to 2.
  LIGHTOP_DEVICE Wide normalized() const {
    const uint32_t bits = __float_as_uint(mantissa);
    const float excess = __uint_as_float(bits >> 23 | __float_as_uint(kWholeUnits)) - (kWholeUnits + kBias);
    return {__uint_as_float((bits & 0x7FFFFF) | __float_as_uint(1)), exponent + excess};
  }

  LIGHTOP_DEVICE float negative_log() const { return 0 - (log2f(mantissa) + exponent) * kLogOf2; }

  // For a quotient that is a probability. Zero over zero is zero.
  LIGHTOP_DEVICE float as_probability() const {
    return fminf(mantissa * ptx::exp2(fminf(fmaxf(exponent, -2 * kBias), kBias)), 1);
  }

  // Added to this, a small whole number lies in the low bits.
  static constexpr float kWholeUnits = 0x1p23f, kBias = 127;

  float mantissa, exponent;
};

LIGHTOP_DEVICE Wide operator*(Wide a, Wide b) { return {a.mantissa * b.mantissa, a.exponent + b.exponent}; }
LIGHTOP_DEVICE Wide operator/(Wide a, Wide b) { return {a.mantissa / b.mantissa, a.exponent - b.exponent}; }

template <class... Others>
LIGHTOP_DEVICE Wide sum_of(Wide first, Others... others) {
  float unit = first.exponent;
  ((unit = fmaxf(unit, others.exponent)), ...);
  return {(first.in_units(unit) + ... + others.in_units(unit)), unit};
}

}  // namespace lightop::lattice::gpu
