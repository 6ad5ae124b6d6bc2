// What the CPU and GPU kernels of the elementwise ops agree on.
#pragma once

#include "generated/mlp_act_enum.h"
#include "runtime/dropout.h"
#include "runtime/view.h"

namespace lightop::elementwise {

// The two operands of an activation, or their gradients or biases. Only a gated one has the second.
struct Operands {
  template <class Args>
  Operands(const Args& args, const Tensor& whole, const Tensor& gate = {}, const Tensor& up = {})
      : first(args.packed ? View(whole).half(args.gate_last) : View(whole ? whole : gate)),
        second(args.packed ? View(whole).half(!args.gate_last) : View(up)) {}

  View first, second;
};

template <class Args>
MlpAct activation_of(const Args& args) {
  return args.approximate ? MlpAct::kGeluTanh : args.act;
}

// What backward works the activation out from. A ReLU keeps its result, which has the same slope as x + bias.
template <class Args>
Operands saved_operands(const Args& args) {
  return {args, args.y ? args.y : args.x, args.gate, args.up};
}

// The x of `scale_add`, as samples of so many rows. It is one sample if nothing differs between them.
struct SampleRows {
  template <class Args>
  SampleRows(const Args& args, const Masks& masks)
      : samples(args.scale.rank() > 1 || masks.drops_samples ? args.x.size(0) : 1),
        rows(samples > 0 ? args.x.rows() / samples : 0),
        width(args.x.width()) {}

  int64_t samples, rows, width;
};

}  // namespace lightop::elementwise
