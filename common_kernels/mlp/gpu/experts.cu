// The block of float experts on the GPU. mlp/problem.h has the formula.
//
// The slots are sorted by expert on the device, and each product is one grouped GEMM. Those that read x or grad_y
// gather its rows as they load them, so neither is ever copied for each slot. Backward sorts again, which costs less
// than keeping the order would.
#include "generated/float_experts_args.h"
#include "generated/float_experts_backward_args.h"
#include "mlp/gpu/epilogues.cuh"
#include "mlp/gpu/slots.cuh"

namespace lightop::mlp::gpu {
namespace {

struct Operands {
  template <class Args>
  Operands(const Args& args, Gemm& gemm)
      : x(gemm.operand(args.x)),
        first(gemm.operand(weight_of(args, args.w1))),
        second(gemm.operand(weight_of(args, args.w2))) {}

  MatrixView x, first, second;
};

}  // namespace

void float_experts(const FloatExpertsArgs& args, Launch& launch) {
  Gemm gemm(args.x.dtype(), launch);
  const Operands in(args, gemm);
  const Routing routing(args.topk_ids, args.topk_weights, in.first.groups, launch);
  const int64_t width = in.second.columns;
  const MatrixView hidden = gemm.temporary(routing.slot_count, width);
  const MatrixView results = gemm.temporary(routing.slot_count, in.second.rows);
  if (launch.sizing() || in.x.rows == 0) return;
  gemm.begin();
  routing.enqueue_sort(launch);

  Product first({}, in.x, in.first, routing.groups(Groups::kRows, true));
  first.bias = MatrixView::of_vectors(args.b1);
  if (!args.interleaved) {
    first.terms[0].b = in.first.with_rows(0, width), first.paired_b = in.first.with_rows(width, width);
    first.paired_bias = first.bias.with_columns(width, width);
  }
  const MatrixView pre = MatrixView::of_rows(args.pre);
  gemm.multiply(first, Activate<true>{Activation::of_experts(args), Halves::of_packed(pre, args.interleaved), hidden,
                                      routing.slots});
  Product second(results, hidden, in.second, routing.groups(Groups::kRows, false));
  second.bias = MatrixView::of_vectors(args.b2);
  gemm.multiply({second});
  enqueue_slot_sums(routing, results, true, MatrixView::of_rows(args.y), pre, launch);
}

void float_experts_backward(const FloatExpertsBackwardArgs& args, Launch& launch) {
  Gemm gemm(args.x.dtype(), launch);
  const Operands in(args, gemm);
  const MatrixView grad_y = gemm.operand(args.grad_y), pre = gemm.dense_operand(args.pre);
  const Routing routing(args.topk_ids, args.topk_weights, in.first.groups, launch);
  const int64_t rows = routing.slot_count, width = in.second.columns;
  const int64_t strips = args.grad_topk_weights ? strips_across(width, false) : 0;
  const MatrixView grad_pre =
      args.grad_x || args.grad_w1 || args.grad_b1 ? gemm.temporary(rows, 2 * width) : MatrixView();
  const MatrixView hidden = args.grad_w2 ? gemm.temporary(rows, width) : MatrixView();
  const MatrixView grad_rows = args.grad_x ? gemm.temporary(rows, in.x.columns) : MatrixView();
  const MatrixView dots(launch.take<char>(rows, strips, sizeof(float)), LIGHTOP_FLOAT32, rows, strips, strips);
  if (launch.sizing()) return;
  gemm.begin();
  routing.enqueue_sort(launch);

  Differentiate<true> epilogue{Activation::of_experts(args), width, Halves::of_packed(pre, args.interleaved),
                               Halves::of_packed(grad_pre, args.interleaved), hidden};
  epilogue.slots = routing.slots, epilogue.weights = routing.weights;
  if (strips > 0) epilogue.dots = reinterpret_cast<float*>(dots.data);
  gemm.multiply({{}, grad_y, in.second.transposed(), routing.groups(Groups::kRows, true)}, epilogue);
  enqueue_weight_gradients(routing, dots, grad_y, MatrixView::of_vectors(args.b2),
                           MatrixView::of_rows(args.grad_topk_weights), launch);

  const Groups sorted = routing.groups(Groups::kRows, false), gathered = routing.groups(Groups::kDepth, true);
  gemm.sum_rows_meanwhile({{grad_pre, MatrixView::of_rows(args.grad_b1), 0, sorted},
                           {grad_y, MatrixView::of_rows(args.grad_b2), 0, gathered, routing.weights}});
  gemm.multiply({{weight_of(args, args.grad_w2), grad_y.transposed(), hidden.transposed(), gathered},
                 {weight_of(args, args.grad_w1).transposed(), in.x.transposed(), grad_pre.transposed(), gathered},
                 {grad_rows, grad_pre, in.first.transposed(), sorted}});
  enqueue_slot_sums(routing, grad_rows, false, MatrixView::of_rows(args.grad_x), {}, launch);
}

}  // namespace lightop::mlp::gpu
