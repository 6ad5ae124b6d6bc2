// Probabilities too small for any floating-point type, on the CPU: a mantissa and an exponent, each a double.
//
// Unlike logarithms they add without exp or log, and their relative error does not grow as they shrink. Real is double
// or a vector of them. Zero has the exponent -inf, and like every other value a positive mantissa.
#pragma once

#include <cmath>

#include "simd/vec.h"

namespace lightop::lattice::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

constexpr int kDoubleLanes = kLanes / 2;
using Doubles = double __attribute__((vector_size(8 * kDoubleLanes)));

constexpr double kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634;

template <class Real>
struct Probability {
  Real mantissa, exponent;

  LIGHTOP_INLINE static Probability zero() { return {all(1), all(-INFINITY)}; }
  LIGHTOP_INLINE static Probability one() { return {all(1), all(0)}; }

  // To within 3e-10.
  LIGHTOP_INLINE static Probability from_log2(Real x) {
    const Real whole = x + kRounder - kRounder, r = at_most(at_least(x - whole, -0.5), 0.5) * kLn2, square = r * r;
    const Real even = (((square * (1. / 40320) + 1. / 720) * square + 1. / 24) * square + 0.5) * square + 1.;
    const Real odd = ((square * (1. / 5040) + 1. / 120) * square + 1. / 6) * square + 1.;
    return {odd * r + even, whole};
  }

  LIGHTOP_INLINE Probability operator*(Probability other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }

  LIGHTOP_INLINE Probability operator+(Probability other) const {
    const Real top = exponent > other.exponent ? exponent : other.exponent;
    return {mantissa * power_of_two(exponent - top) + other.mantissa * power_of_two(other.exponent - top), top};
  }

  // Brings the mantissa into [1, 2). A recursion does so once a step.
  LIGHTOP_INLINE Probability normalised() const {
    const Bits bits = cast<Bits>(mantissa);
    const Real shift = cast<Real>(bits >> 52 | cast<uint64_t>(kRounder)) - (kRounder + kBias);
    return {cast<Real>((bits & kFraction) | cast<uint64_t>(1.)), exponent + shift};
  }

  LIGHTOP_INLINE Probability inverse() const { return {1. / mantissa, -exponent}; }

  // As a plain number. It is kept within 1, which exponents too large to be exact could pass.
  LIGHTOP_INLINE Real plain() const {
    const Real value = at_most(mantissa * power_of_two(at_most(exponent, -kNegligible)), 1);
    return exponent > kNegligible ? value : all(0);
  }

  Real negative_log() const { return 0 - (std::log2(mantissa) + exponent) * kLn2; }

 private:
  using Longs = uint64_t __attribute__((vector_size(sizeof(Doubles))));
  using Bits = std::conditional_t<std::is_same_v<Real, double>, uint64_t, Longs>;

  // Adding kRounder rounds to an integer, and leaves it in the low bits.
  static constexpr double kRounder = 0x1.8p52, kBias = 1023, kNegligible = -100;
  static constexpr uint64_t kFraction = (uint64_t{1} << 52) - 1;

  template <class To, class From>
  LIGHTOP_INLINE static To cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
  }

  LIGHTOP_INLINE static Real all(double value) { return value - Real{}; }
  // Each gives the limit for a NaN, which is the difference between the exponents of two zeros.
  LIGHTOP_INLINE static Real at_least(Real x, double limit) { return x > limit ? x : all(limit); }
  LIGHTOP_INLINE static Real at_most(Real x, double limit) { return x < limit ? x : all(limit); }

  LIGHTOP_INLINE static Real power_of_two(Real whole) {
    return cast<Real>(cast<Bits>(at_least(whole, kNegligible) + (kRounder + kBias)) << 52);
  }
};

}  // namespace lightop::lattice::LIGHTOP_ISA
