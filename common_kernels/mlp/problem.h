// What the CPU and GPU kernels of the feed-forward blocks agree on.
//
//   pre    = x first^T + first_bias        rounded to x's dtype. It is all that backward keeps, beside x
//   hidden = act(pre)                      or, gated, act(min(gate, limit)) * (clamp(up, limit) + up_offset)
//   y      = hidden second^T + second_bias
//
// With experts, each slot of a token has its own row of `pre`, and y is the sum of the slots', times their weights.
#pragma once

#include <cmath>

#include "gemm/product.h"
#include "generated/mlp_act_enum.h"

namespace lightop::mlp {

using gemm::Groups;
using gemm::MatrixView;
using gemm::Product;

struct Activation {
  template <class Args>
  static Activation of_dense(const Args& args) {
    return {args.act, args.act_param};
  }
  template <class Args>
  static Activation of_experts(const Args& args) {
    return {args.act, args.act_param, args.limit > 0 ? args.limit : INFINITY, args.up_offset, args.interleaved};
  }

  MlpAct act;
  float parameter, limit = INFINITY, up_offset = 0;
  bool interleaved = false;  // the gates are the even columns of one matrix, in place of its first half
};

// A weight or its gradient, as [out, in].
template <class Args>
MatrixView weight_of(const Args& args, const Tensor& weight) {
  return args.in_out ? MatrixView::of(weight).transposed() : MatrixView::of(weight);
}

inline const Tensor& either(const Tensor& plain, const Tensor& gated) { return plain ? plain : gated; }

}  // namespace lightop::mlp
