// The forward of an activation on the CPU, for any kernel that begins with one.
#pragma once

#include "generated/mlp_act_enum.h"
#include "simd/vec.h"

namespace lightop::elementwise::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

// One operand of a run of elements. The bias may be null.
struct Biased {
  const float *values, *bias;

  explicit operator bool() const { return values != nullptr; }
  template <class Step>
  LIGHTOP_INLINE Vec at(Step s) const {
    return bias ? s.load(values) + s.load(bias) : s.load(values);
  }
};

// y = act(gate) * up, where `up` may be absent.
void activate_run(MlpAct act, float parameter, int64_t count, Biased gate, Biased up, float* y);

}  // namespace lightop::elementwise::LIGHTOP_ISA
