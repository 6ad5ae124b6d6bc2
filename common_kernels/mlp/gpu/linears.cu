// Linear layers on one input, on the GPU. Each way, all their products are independent and may share a launch. The
// input's gradient is one product with a term for each layer, and the biases' gradients are summed meanwhile.
#include "mlp/linears.h"

#include "gemm/gpu/gemm.cuh"

namespace lightop::mlp::gpu {

using namespace lightop::gemm::gpu;

void linears(const LinearsArgs& args, Launch& launch) {
  Gemm gemm(args.x.dtype(), launch);
  const MatrixView x = gemm.operand(args.x);
  const auto layers = layers_of(args);
  Product products[kMostLinears];
  for (int i = 0; i < kMostLinears; ++i) {
    products[i] = {layers[i].y, x, gemm.operand(layers[i].weight)};
    products[i].bias = layers[i].bias;
  }
  if (launch.sizing()) return;
  gemm.begin();
  gemm.multiply({products[0], products[1], products[2]});
}

void linears_backward(const LinearsBackwardArgs& args, Launch& launch) {
  Gemm gemm(args.x.dtype(), launch);
  const bool trains_weights = args.grad_w1 || args.grad_w2 || args.grad_w3;
  const MatrixView x = trains_weights ? gemm.operand(args.x) : MatrixView();
  Product to_x, to_weights[kMostLinears];
  RowSum partial[kMostLinears], whole[kMostLinears];
  MatrixView first_weight;
  int count = 0;
  for (const LinearGradients& layer : layers_of(args)) {
    if (!layer.grad_y) continue;
    const MatrixView grad_y = gemm.operand(layer.grad_y);
    if (args.grad_x) {
      const MatrixView weight = count ? gemm.operand_like(first_weight, layer.weight) : gemm.operand(layer.weight);
      if (count == 0) first_weight = weight;
      to_x.terms[count] = {grad_y, weight.transposed()}, to_x.result = MatrixView::of_rows(args.grad_x);
    }
    to_weights[count] = {layer.grad_weight, grad_y.transposed(), x.transposed()};
    const MatrixView sums = partial_sums(layer.grad_bias, ceil_div(grad_y.rows, kSummedRows), launch);
    partial[count] = {grad_y, sums, kSummedRows};
    whole[count++] = {sums, MatrixView::of_rows(layer.grad_bias), sums.rows};
  }
  if (launch.sizing()) return;
  clear_unreached(args, [&](const Tensor& gradient) { fill_zero(gradient, launch); });
  gemm.begin();
  gemm.sum_rows_meanwhile({partial[0], partial[1], partial[2]});
  gemm.multiply({to_x, to_weights[0], to_weights[1], to_weights[2]});
  enqueue_row_sums(whole, count, launch);
}

}  // namespace lightop::mlp::gpu
