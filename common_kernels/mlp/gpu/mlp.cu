// The dense feed-forward block on the GPU. mlp/problem.h has the formula.
//
// Forward is two launches. The first has the activation as its epilogue, and for a gate reads both weights side by
// side. Backward's first product has the activation's gradient as its epilogue, which also makes the hidden values
// again. The other products are independent of each other, so small ones share a launch.
#include "generated/mlp_args.h"
#include "generated/mlp_backward_args.h"
#include "mlp/gpu/epilogues.cuh"

namespace lightop::mlp::gpu {
namespace {

struct Operands {
  template <class Args>
  Operands(const Args& args, Gemm& gemm)
      : x(gemm.operand(args.x)),
        first(gemm.operand(weight_of(args, either(args.w1, args.gate)))),
        up(gemm.operand_like(first, weight_of(args, args.up))),
        second(gemm.operand(weight_of(args, either(args.w2, args.down)))) {}

  MatrixView x, first, up, second;
};

}  // namespace

void mlp(const MlpArgs& args, Launch& launch) {
  Gemm gemm(args.x.dtype(), launch);
  const Operands in(args, gemm);
  const MatrixView hidden = gemm.temporary(in.x.rows, in.first.rows);
  if (launch.sizing() || in.x.rows == 0) return;
  gemm.begin();

  Product first({}, in.x, in.first), second(MatrixView::of_rows(args.y), hidden, in.second);
  first.paired_b = in.up, first.bias = MatrixView::of_vectors(args.b1), second.bias = MatrixView::of_vectors(args.b2);
  const Activation f = Activation::of_dense(args);
  const Halves pre(MatrixView::of_rows(args.pre), MatrixView::of_rows(args.pre_up));
  in.up ? gemm.multiply(first, Activate<true>{f, pre, hidden}) : gemm.multiply(first, Activate<false>{f, pre, hidden});
  gemm.multiply({second});
}

void mlp_backward(const MlpBackwardArgs& args, Launch& launch) {
  const Tensor &grad_first = either(args.grad_w1, args.grad_gate), &grad_second = either(args.grad_w2, args.grad_down);
  Gemm gemm(args.x.dtype(), launch);
  const Operands in(args, gemm);
  const int64_t rows = in.x.rows, width = in.first.rows;
  const MatrixView grad_y = gemm.operand(args.grad_y);
  const MatrixView pre = gemm.dense_operand(args.pre), pre_up = gemm.dense_operand(args.pre_up);
  const bool needs_grad_pre = args.grad_x || grad_first || args.grad_up;
  const MatrixView grad_pre = needs_grad_pre ? gemm.temporary(rows, width) : MatrixView();
  const MatrixView grad_pre_up = needs_grad_pre && in.up ? gemm.temporary(rows, width) : MatrixView();
  const MatrixView hidden = grad_second ? gemm.temporary(rows, width) : MatrixView();
  const MatrixView first_sums = partial_sums(args.grad_b1, ceil_div(rows, kStripRows), launch);
  const MatrixView second_sums = partial_sums(args.grad_b2, ceil_div(rows, kSummedRows), launch);
  if (launch.sizing()) return;
  gemm.begin();

  gemm.sum_rows_meanwhile({{grad_y, second_sums, kSummedRows}});
  const Product to_hidden({}, grad_y, in.second.transposed());
  const Activation f = Activation::of_dense(args);
  if (in.up) {
    gemm.multiply(to_hidden, Differentiate<true>{f, width, {pre, pre_up}, {grad_pre, grad_pre_up}, hidden});
  } else if (grad_pre || hidden || first_sums) {
    gemm.multiply(to_hidden,
                  Differentiate<false>{f, width, pre, grad_pre, hidden, reinterpret_cast<float*>(first_sums.data)});
  }
  gemm.sum_rows_meanwhile({{first_sums, MatrixView::of_rows(args.grad_b1), first_sums.rows},
                           {second_sums, MatrixView::of_rows(args.grad_b2), second_sums.rows}});

  Product to_x(MatrixView::of_rows(args.grad_x), grad_pre, in.first.transposed());
  to_x.terms[1] = {grad_pre_up, in.up.transposed()};
  gemm.multiply({to_x,
                 {weight_of(args, grad_first), grad_pre.transposed(), in.x.transposed()},
                 {weight_of(args, args.grad_up), grad_pre_up.transposed(), in.x.transposed()},
                 {weight_of(args, grad_second), grad_y.transposed(), hidden.transposed()}});
}

}  // namespace lightop::mlp::gpu
