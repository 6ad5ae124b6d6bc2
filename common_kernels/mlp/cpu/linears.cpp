// Linear layers on one input, on the CPU: their products one after another.
#include "mlp/linears.h"

#include <cstring>

#include "mlp/cpu/steps.h"

namespace lightop::mlp::LIGHTOP_ISA {

void linears(const LinearsArgs& args, Launch& launch) {
  const TensorRows x(args.x, launch);
  if (launch.sizing()) return;
  x.prepare();
  for (const Linear& layer : layers_of(args)) {
    Product product(layer.y, x, layer.weight);
    product.bias = layer.bias;
    multiply(product, launch);
  }
}

void linears_backward(const LinearsBackwardArgs& args, Launch& launch) {
  const auto layers = layers_of(args);
  const TensorRows x(args.x, launch),
      incoming[] = {{layers[0].grad_y, launch}, {layers[1].grad_y, launch}, {layers[2].grad_y, launch}};
  if (launch.sizing()) return;
  clear_unreached(args, [](const Tensor& gradient) {
    if (gradient && gradient.elements())
      std::memset(gradient.data(), 0, gradient.elements() * float_bytes(gradient.dtype()));
  });
  x.prepare();
  Product to_x;
  for (int i = 0, terms = 0; i < kMostLinears; ++i) {
    if (!layers[i].grad_y) continue;
    const TensorRows& grad_y = incoming[i];
    grad_y.prepare();
    to_x.terms[terms++] = {grad_y, layers[i].weight.transposed()}, to_x.result = MatrixView::of_rows(args.grad_x);
    multiply({layers[i].grad_weight, grad_y.transposed(), x.transposed()}, launch);
    sum_rows(grad_y, MatrixView::of_rows(layers[i].grad_bias), {}, nullptr, launch);
  }
  multiply(to_x, launch);
}

}  // namespace lightop::mlp::LIGHTOP_ISA
