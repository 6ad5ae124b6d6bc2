// Elementary functions on the special function units, and with them the activations.
#pragma once

#include "gpu/chunk.cuh"
#include "gpu/ptx.cuh"
#include "runtime/activation.h"

namespace lightop::gpu {

// It is long, and rarely needed.
static __device__ __noinline__ float pow_out_of_line(float x, float exponent) { return powf(x, exponent); }

struct Math {
  using Real = float;

  LIGHTOP_DEVICE static float splat(float value) { return value; }
  LIGHTOP_DEVICE static float abs(float x) { return fabsf(x); }
  LIGHTOP_DEVICE static float reciprocal(float x) { return ptx::reciprocal(x); }
  LIGHTOP_DEVICE static float exp(float x) { return ptx::exp2(x * 1.442695041f); }
  LIGHTOP_DEVICE static float exp_of_negative(float x) { return exp(x); }
  LIGHTOP_DEVICE static float at_most(float x, float limit) { return fminf(x, limit); }

  // Near zero, where exp(x) - 1 would cancel, it is the Taylor series.
  LIGHTOP_DEVICE static float expm1(float x) {
    float series = 1;
    unrolled<7>([&](int i) { series = series * (x * (1.f / (8 - i))) + 1; });
    return fabsf(x) < 0.5f ? x * series : exp(x) - 1;
  }

  LIGHTOP_DEVICE static float pow(float x, float exponent) {
    return exponent == 1 ? x : exponent == 2 ? x * x : pow_out_of_line(x, exponent);
  }
};

// Without its slope it needs only five instructions.
LIGHTOP_DEVICE float silu(float x) { return x * Math::reciprocal(1 + Math::exp(-x)); }

template <int kSize, class Function>
LIGHTOP_DEVICE Activated<Chunk<kSize>> for_each_element(const Chunk<kSize>& x, Function function) {
  Activated<Chunk<kSize>> result;
  unrolled<kSize>([&](int i) {
    const Activated<float> one = function(x[i]);
    result.value[i] = one.value, result.slope[i] = one.slope;
  });
  return result;
}

// `act` must be among the choices, which are all that the kernel carries code for. The branch is uniform, and
// is taken once for a whole chunk.
template <Act kFirstChoice, Act... kOtherChoices, int kSize>
LIGHTOP_DEVICE Activated<Chunk<kSize>> activated(Choices<kFirstChoice, kOtherChoices...>, Act act,
                                                 const Chunk<kSize>& x, float parameter = 0) {
  if constexpr (sizeof...(kOtherChoices) > 0) {
    if (act != kFirstChoice) return activated(Choices<kOtherChoices...>{}, act, x, parameter);
  }
  return for_each_element(x, [&](float value) { return Activations<Math>::apply<kFirstChoice>(value, parameter); });
}

}  // namespace lightop::gpu
