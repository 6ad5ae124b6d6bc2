// What the CPU and GPU kernels of the elementwise ops agree on.
#pragma once

#include "runtime/dropout.h"
#include "runtime/view.h"

namespace lightop {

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

// The random part of dropout_add: one mask element for each element, or with droppath for each sample.
struct ElementMasks {
  template <class Args>
  ElementMasks(const Args& args, const Tensor& activation, const lightop_context& context)
      : dropout(args.p, !args.droppath || args.scale_by_keep, args.seed, args.fixed_seed),
        // A sample of a 1-D tensor is an element.
        drops_samples(dropout.active && args.droppath && activation.rank() > 1),
        drops_elements(dropout.active && !drops_samples),
        global(activation, context) {}

  Dropout dropout;
  bool drops_samples, drops_elements;
  GlobalRows global;
};

}  // namespace lightop
