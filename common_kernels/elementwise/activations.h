// The activations of a feed-forward block: those of runtime/activation.h, and some more.
#pragma once

#include "generated/mlp_act_enum.h"
#include "runtime/activation.h"

namespace lightop::elementwise {

template <class Math, MlpAct kAct>
LIGHTOP_KERNEL_CODE Activated<typename Math::Real> mlp_activated(typename Math::Real x, float parameter) {
  using Real = typename Math::Real;
  using Shared = Activations<Math>;
  if constexpr (kAct == MlpAct::kSquaredRelu) {
    const Real positive = Shared::template apply<Act::kRelu>(x, 0).value;
    return {positive * positive, positive + positive};
  } else if constexpr (kAct == MlpAct::kQuickGelu) {
    constexpr float kSteepness = 1.702f;
    const Activated<Real> gate = Shared::template apply<Act::kSigmoid>(x * kSteepness, 0);
    return {x * gate.value, x * (gate.slope * kSteepness) + gate.value};
  } else if constexpr (kAct == MlpAct::kMish) {
    // tanh(log(1 + e)) is n / (n + 2), with n = e * (e + 2). Beyond the limit it is 1, and n would soon overflow.
    constexpr float kLimit = 20;
    const Real e = Math::exp(Math::at_most(x, kLimit)), n = e * (e + 2.f), inverse = Math::reciprocal(n + 2.f);
    const Real gate = n * inverse, slope = x > kLimit ? Math::splat(0) : (n - e) * inverse * inverse * 4.f;
    return {x * gate, x * slope + gate};
  } else if constexpr (kAct == MlpAct::kElu) {
    const Real below = Math::expm1(Math::at_most(x, 0)) * parameter;
    return {x <= 0.f ? below : x, x > 0.f ? Math::splat(1) : Math::exp(x) * parameter};
  } else if constexpr (kAct == MlpAct::kSoftcap) {
    const Activated<Real> unit = Shared::template apply<Act::kTanh>(x * (1 / parameter), 0);
    return {unit.value * parameter, unit.slope};
  } else {
    return Shared::template apply<static_cast<Act>(kAct)>(x, parameter);
  }
}

}  // namespace lightop::elementwise
