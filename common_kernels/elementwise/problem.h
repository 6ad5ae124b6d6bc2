// What the CPU and GPU kernels of the elementwise ops agree on.
#pragma once

#include "generated/act_enum.h"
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
Act activation_of(const Args& args) {
  return !args.gelu ? Act::kSilu : args.approximate ? Act::kGeluTanh : Act::kGelu;
}

}  // namespace lightop::elementwise
