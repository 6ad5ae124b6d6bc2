// The activations and their derivatives, written once for a GPU's floats and a CPU's vectors.
//
// `Math` gives the type `Real`, and its elementary functions. There are no branches on values,
// only selections. A NaN stays a NaN, and at a kink the derivative is PyTorch's.
#pragma once

#include "generated/act_enum.h"
#include "runtime/portable.h"

namespace lightop {

// Callers that want only one of the two leave the compiler to drop the other.
template <class Real>
struct Activated {
  Real value, slope;
};

template <class Math>
struct Activations {
  using Real = typename Math::Real;
  using Result = Activated<Real>;

  template <Act kAct>
  LIGHTOP_KERNEL_CODE static Result apply(Real x, float parameter) {
    const Real zero = Math::splat(0), one = Math::splat(1);
    if constexpr (kAct == Act::kIdentity) {
      return {x, one};
    } else if constexpr (kAct == Act::kRelu) {
      return {x <= 0.f ? zero : x, x > 0.f ? one : zero};
    } else if constexpr (kAct == Act::kRelu6) {
      return clipped(x, 6);
    } else if constexpr (kAct == Act::kClippedRelu) {
      return clipped(x, parameter);
    } else if constexpr (kAct == Act::kLeakyRelu) {
      return {x > 0.f ? x : x * parameter, x > 0.f ? one : Math::splat(parameter)};
    } else if constexpr (kAct == Act::kSoftrelu) {
      return {(x < 0.f ? zero : x) + log1p(Math::exp_of_negative(-Math::abs(x))), sigmoid(x).value};
    } else if constexpr (kAct == Act::kAbs) {
      return {Math::abs(x), x > 0.f ? one : x < 0.f ? -one : zero};
    } else if constexpr (kAct == Act::kPower) {
      return {Math::pow(x, parameter), parameter == 0 ? zero : Math::pow(x, parameter - 1) * parameter};
    } else if constexpr (kAct == Act::kSigmoid) {
      return sigmoid(x);
    } else if constexpr (kAct == Act::kTanh) {
      const Real e = Math::expm1(Math::abs(x) * -2.f), magnitude = -e * Math::reciprocal(e + 2.f);
      return {x < 0.f ? -magnitude : magnitude, 1.f - magnitude * magnitude};
    } else if constexpr (kAct == Act::kSilu) {
      return gated(x, sigmoid(x));
    } else if constexpr (kAct == Act::kGelu) {
      return gated(x, normal_distribution(x));
    } else if constexpr (kAct == Act::kGeluTanh) {
      // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
      constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
      const Real square = x * x;
      const Result gate = sigmoid(x * (square * kCubic + kLinear));
      return gated(x, {gate.value, gate.slope * (square * (3 * kCubic) + kLinear)});
    } else if constexpr (kAct == Act::kHardswish) {
      const Result gate = clipped(x + 3.f, 6);
      return gated(x, {gate.value * (1.f / 6), gate.slope * (1.f / 6)});
    } else {
      static_assert(kAct == Act::kHardsigmoid);
      const Result line = clipped(x * parameter + 0.5f, 1);
      return {line.value, line.slope * parameter};
    }
  }

  LIGHTOP_KERNEL_CODE static Result celu(Real x, float alpha, float inverse_alpha) {
    const Real scaled = x * inverse_alpha;
    return {x > 0.f ? x : Math::expm1(scaled) * alpha, x > 0.f ? Math::splat(1) : Math::exp(scaled)};
  }

 private:
  template <class... Higher>
  LIGHTOP_KERNEL_CODE static Real polynomial(Real x, float constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
      return Math::splat(constant);
    } else {
      return polynomial(x, higher...) * x + constant;
    }
  }

  LIGHTOP_KERNEL_CODE static Result gated(Real x, Result gate) { return {x * gate.value, x * gate.slope + gate.value}; }

  LIGHTOP_KERNEL_CODE static Result clipped(Real x, float ceiling) {
    const Real zero = Math::splat(0), below_ceiling = x < ceiling ? Math::splat(1) : zero;
    return {x <= 0.f ? zero : x > ceiling ? Math::splat(ceiling) : x, x > 0.f ? below_ceiling : zero};
  }

  // From both the sigmoid and its complement, so that neither tail cancels or overflows.
  LIGHTOP_KERNEL_CODE static Result sigmoid(Real x) {
    const Real odds = Math::exp_of_negative(-Math::abs(x)), high = Math::reciprocal(odds + 1.f), low = odds * high;
    return {x < 0.f ? low : high, low * high};
  }

  // The tail is the bell times a minimax polynomial, whose fit errs by under 4e-9 and under 2e-4 of the tail. Its
  // variable is small where the tail is large, so that an approximate reciprocal does no harm.
  LIGHTOP_KERNEL_CODE static Result normal_distribution(Real x) {
    constexpr float kPeakDensity = 0.3989422804f;
    const Real bell = Math::exp_of_negative(x * x * -0.5f), size = Math::at_most(Math::abs(x), 16);
    const Real tail = bell * polynomial(size * Math::reciprocal(size + 4.f), 0.5f, -1.59576853f, 2.40419546f,
                                        -2.10583222f, 0.865372266f, 0.137128859f, -0.293277653f, 0.0878744728f);
    return {x < 0.f ? tail : 1.f - tail, bell * kPeakDensity};
  }

  // For x in [0, 1], as 2 atanh(x / (2 + x)).
  LIGHTOP_KERNEL_CODE static Real log1p(Real x) {
    const Real s = x * Math::reciprocal(x + 2.f);
    return s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13);
  }
};

}  // namespace lightop
