// The dense feed-forward block on the CPU: its products one after another. mlp/problem.h has the formula.
#include "generated/mlp_args.h"
#include "generated/mlp_backward_args.h"
#include "mlp/cpu/steps.h"

namespace lightop::mlp::LIGHTOP_ISA {

void mlp(const MlpArgs& args, Launch& launch) {
  const TensorRows x(args.x, launch);
  const MatrixView first = weight_of(args, either(args.w1, args.gate));
  auto saved_or_temporary = [&](const Tensor& saved) {
    return saved ? MatrixView::of_rows(saved) : temporary(x.dtype, x.rows, first.rows, launch);
  };
  const Halves pre{saved_or_temporary(args.pre), args.up ? saved_or_temporary(args.pre_up) : MatrixView()};
  const MatrixView hidden = args.pre ? saved_or_temporary({}) : pre.gate;
  if (launch.sizing()) return;
  x.prepare();

  Product to_pre(pre.gate, x, first),
      to_y(MatrixView::of_rows(args.y), hidden, weight_of(args, either(args.w2, args.down)));
  to_pre.bias = MatrixView::of_vectors(args.b1), to_y.bias = MatrixView::of_vectors(args.b2);
  multiply(to_pre, launch);
  multiply({pre.up, x, weight_of(args, args.up)}, launch);
  activate(Activation::of_dense(args), pre, hidden, launch);
  multiply(to_y, launch);
}

void mlp_backward(const MlpBackwardArgs& args, Launch& launch) {
  const TensorRows x(args.x, launch), grad_y(args.grad_y, launch), pre(args.pre, launch), pre_up(args.pre_up, launch);
  auto like_pre = [&] { return temporary(x.dtype, pre.rows, pre.columns, launch); };
  const Halves grad_pre{like_pre(), args.up ? like_pre() : MatrixView()};
  const MatrixView hidden = like_pre();
  if (launch.sizing()) return;
  for (const TensorRows* each : {&x, &grad_y, &pre, &pre_up}) each->prepare();

  multiply({hidden, grad_y, weight_of(args, either(args.w2, args.down)).transposed()}, launch);
  differentiate(Activation::of_dense(args), {pre, pre_up}, hidden, grad_pre, {}, launch);
  Product to_x(MatrixView::of_rows(args.grad_x), grad_pre.gate,
               weight_of(args, either(args.w1, args.gate)).transposed());
  to_x.terms[1] = {grad_pre.up, weight_of(args, args.up).transposed()};
  multiply(to_x, launch);
  multiply({weight_of(args, either(args.grad_w1, args.grad_gate)), grad_pre.gate.transposed(), x.transposed()}, launch);
  multiply({weight_of(args, args.grad_up), grad_pre.up.transposed(), x.transposed()}, launch);
  multiply({weight_of(args, either(args.grad_w2, args.grad_down)), grad_y.transposed(), hidden.transposed()}, launch);
  sum_rows(grad_pre.gate, MatrixView::of_rows(args.grad_b1), {}, nullptr, launch);
  sum_rows(grad_y, MatrixView::of_rows(args.grad_b2), {}, nullptr, launch);
}

}  // namespace lightop::mlp::LIGHTOP_ISA
