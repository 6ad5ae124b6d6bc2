// What the CPU and GPU kernels of the elementwise ops agree on.
#pragma once

#include "runtime/view.h"

namespace lightop::elementwise {

// The two operands of an activation, or their gradients or biases. Only a gated one has the second.
struct Operands {
  Operands(const Tensor& whole, const Tensor& gate, const Tensor& up, bool packed)
      : first(packed ? View(whole).half(0) : View(whole ? whole : gate)),
        second(packed ? View(whole).half(1) : View(up)) {}

  View first, second;
};

template <class Args>
int activation_of(const Args& args) {
  return !args.gelu ? LIGHTOP_ACT_SILU : args.approximate ? LIGHTOP_ACT_GELU_TANH : LIGHTOP_ACT_GELU;
}

}  // namespace lightop::elementwise
