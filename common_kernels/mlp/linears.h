// Up to three linear layers on one input, as the CPU and GPU kernels read their arguments.
#pragma once

#include <array>

#include "generated/linears_args.h"
#include "generated/linears_backward_args.h"
#include "mlp/problem.h"

namespace lightop::mlp {

constexpr int kMostLinears = 3;
static_assert(kMostLinears <= Product::kMostTerms, "the input's gradient has a term for each");

// The views of a layer that the call lacks are absent. Weights are [out, in].
struct Linear {
  MatrixView weight, bias, y;
};

struct LinearGradients {
  Tensor grad_y, grad_bias;
  MatrixView weight, grad_weight;
};

inline std::array<Linear, kMostLinears> layers_of(const LinearsArgs& a) {
  auto layer = [&](const Tensor& weight, const Tensor& bias, const Tensor& y) {
    return Linear{weight_of(a, weight), MatrixView::of_vectors(bias), MatrixView::of_rows(y)};
  };
  return {layer(a.w1, a.b1, a.y1), layer(a.w2, a.b2, a.y2), layer(a.w3, a.b3, a.y3)};
}

inline std::array<LinearGradients, kMostLinears> layers_of(const LinearsBackwardArgs& a) {
  auto layer = [&](const Tensor& grad_y, const Tensor& grad_bias, const Tensor& weight, const Tensor& grad_weight) {
    return LinearGradients{grad_y, grad_bias, weight_of(a, weight), weight_of(a, grad_weight)};
  };
  return {layer(a.grad_y1, a.grad_b1, a.w1, a.grad_w1), layer(a.grad_y2, a.grad_b2, a.w2, a.grad_w2),
          layer(a.grad_y3, a.grad_b3, a.w3, a.grad_w3)};
}

// The gradients that no incoming one reaches, and which are therefore zeros.
template <class Clear>
void clear_unreached(const LinearsBackwardArgs& a, Clear clear) {
  if (!a.grad_y1) clear(a.grad_w1), clear(a.grad_b1);
  if (!a.grad_y2) clear(a.grad_w2), clear(a.grad_b2);
  if (!a.grad_y3) clear(a.grad_w3), clear(a.grad_b3);
  if (!a.grad_y1 && !a.grad_y2 && !a.grad_y3) clear(a.grad_x);
}

}  // namespace lightop::mlp
