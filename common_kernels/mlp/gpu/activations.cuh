// The activations as an epilogue computes them. It has only four warps, so on 16-bit floats the usual ones take short
// forms, of half the instructions. Each errs by far less than the rounding of its argument does.
#pragma once

#include "elementwise/activations.h"
#include "gpu/math.cuh"
#include "mlp/problem.h"

namespace lightop::mlp::gpu {

using namespace lightop::gpu;

constexpr float kLog2E = 1.442695041f;

// x * sigmoid(z), given -z * log2(e) and z's slope.
LIGHTOP_DEVICE Activated<float> times_sigmoid(float x, float exponent, float steepness) {
  const float gate = ptx::reciprocal(1 + ptx::exp2(exponent)), value = x * gate;
  return {value, gate + (value - value * gate) * steepness};
}

// The logarithm of the normal distribution's tail is a minimax polynomial that falls for ever. The tail errs by under
// 1.2e-4 * (1 + x^2) of itself, and the result by under 4e-5.
LIGHTOP_DEVICE Activated<float> short_gelu(float x) {
  constexpr float kCoefficients[] = {0.00500054844f, -0.0459349379f, -0.466002107f, -1.1491524f, -1};
  constexpr float kLogOfPeakDensity = -1.325748065f;
  const float size = fabsf(x);
  float exponent = -0.000231318845f;
  unrolled<5>([&](int i) { exponent = exponent * size + kCoefficients[i]; });
  const float tail = ptx::exp2(exponent), density = ptx::exp2(x * x * (-kLog2E / 2) + kLogOfPeakDensity);
  return {fmaxf(x, 0) - size * tail, 0.5f + copysignf(0.5f - tail + size * density, x)};
}

template <MlpAct kAct>
LIGHTOP_DEVICE Activated<float> short_form(float x, float parameter) {
  if constexpr (kAct == MlpAct::kSilu || kAct == MlpAct::kQuickGelu) {
    constexpr float kSteepness = kAct == MlpAct::kSilu ? 1 : 1.702f;
    return times_sigmoid(x, x * (-kLog2E * kSteepness), kSteepness);
  } else if constexpr (kAct == MlpAct::kGeluTanh) {
    constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
    const float square = x * x;
    return times_sigmoid(x, x * (square * (-kLog2E * kCubic) - kLog2E * kLinear), square * (3 * kCubic) + kLinear);
  } else if constexpr (kAct == MlpAct::kGelu) {
    return short_gelu(x);
  } else {
    return elementwise::mlp_activated<Math, kAct>(x, parameter);
  }
}

// The branches are uniform, and are taken once for a whole chunk.
template <MlpAct kFirst, MlpAct... kOthers, int kSize>
LIGHTOP_DEVICE Activated<Chunk<kSize>> activated(Choices<kFirst, kOthers...>, const Activation& f, Dtype dtype,
                                                 const Chunk<kSize>& x) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (f.act != kFirst) return activated(Choices<kOthers...>{}, f, dtype, x);
  }
  if (dtype != LIGHTOP_FLOAT32)
    return for_each_element(x, [&](float value) { return short_form<kFirst>(value, f.parameter); });
  return for_each_element(x, [&](float value) { return elementwise::mlp_activated<Math, kFirst>(value, f.parameter); });
}

}  // namespace lightop::mlp::gpu
