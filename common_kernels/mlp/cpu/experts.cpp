// The block of float experts on the CPU. It sorts the slots by expert, and each product is then one grouped GEMM.
// mlp/problem.h has the formula.
#include <numeric>

#include "generated/float_experts_args.h"
#include "generated/float_experts_backward_args.h"
#include "mlp/cpu/steps.h"
#include "mlp/sorted_slots.h"

namespace lightop::mlp::LIGHTOP_ISA {
namespace {

struct Routing : SortedSlots {
  using SortedSlots::SortedSlots;

  // Returns how many slots have an expert. Filling each expert's rows from its end leaves `starts` at its first.
  int sort() const {
    std::fill_n(starts, experts + 1, 0);
    for (int slot = 0; slot < slot_count; ++slot) {
      if ((rows[slot] = ids.expert(slot / top_k, slot % top_k, experts)) >= 0) ++starts[rows[slot]];
    }
    std::partial_sum(starts, starts + experts + 1, starts);
    for (int slot = slot_count - 1; slot >= 0; --slot) {
      if (rows[slot] < 0) continue;
      const int row = rows[slot] = --starts[rows[slot]];
      slots[row] = slot, tokens[row] = slot / top_k;
      read_run(slot_weights, {slot / top_k, slot % top_k, 1}, 0, weights + row);
    }
    return starts[experts];
  }
};

// result[token] is the sum of its slots' rows, each times its weight if `weighs`. A bad id gives NaN.
void sum_slots(const Routing& r, const MatrixView& sorted, bool weighs, const MatrixView& result,
               const Launch& launch) {
  for_each_run(result.rows, result.columns, launch, [&](const Tile& run) {
    ShortTileBuffer sums, own;
    std::fill_n(sums.values, run.count, 0.f);
    for (int choice = 0; choice < r.top_k; ++choice) {
      const int row = r.rows[run.row * r.top_k + choice];
      if (row == kBadId) std::fill_n(sums.values, run.count, NAN);
      if (row < 0) continue;
      read_run(sorted, {row, run.column, run.count}, 0, own.values);
      const float weight = weighs ? r.weights[row] : 1;
      for_each_step(run.count,
                    [&](auto s) { s.store(sums.values, s.load(sums.values) + s.load(own.values) * weight); });
    }
    write_run(result, run, 0, sums.values);
  });
}

void save_by_slot(const Routing& r, const MatrixView& sorted, const MatrixView& saved, const Launch& launch) {
  for_each_run(saved.rows, saved.columns, launch, [&](const Tile& run) {
    const int row = r.rows[run.row], bytes = run.count * float_bytes(saved.dtype);
    char* const target = saved.address(run.row, run.column);
    row < 0 ? std::memset(target, 0, bytes) : std::memcpy(target, sorted.address(row, run.column), bytes);
  });
}

// Each slot's is its row's dot product, plus that of its token's grad_y with its expert's bias, if any.
void write_weight_gradients(const Routing& r, float* dots, const MatrixView& grad_y, const MatrixView& bias,
                            const MatrixView& result, const Launch& launch) {
  for_each_run(r.starts[r.experts], bias.columns, launch, [&](const Tile& run) {
    ShortTileBuffer grads, biases;
    const int token = r.tokens[run.row], expert = r.ids.expert(token, r.slots[run.row] % r.top_k, r.experts);
    read_run(grad_y, {token, run.column, run.count}, 0, grads.values);
    read_run(bias, {0, run.column, run.count}, expert, biases.values);
    Vec dot{};
    for_each_step(run.count, [&](auto s) { dot += s.load(grads.values) * s.load(biases.values); });
    dots[run.row] += sum_of_lanes(dot);
  });
  for (int slot = 0; slot < r.slot_count; ++slot) {
    const float value = r.rows[slot] >= 0 ? dots[r.rows[slot]] : r.rows[slot] == kBadId ? NAN : 0;
    write_run(result, {slot / r.top_k, slot % r.top_k, 1}, 0, &value);
  }
}

}  // namespace

void float_experts(const FloatExpertsArgs& args, Launch& launch) {
  const MatrixView x = MatrixView::of(args.x), first = weight_of(args, args.w1), second = weight_of(args, args.w2);
  const Routing routing(args.topk_ids, args.topk_weights, first.groups, launch);
  auto sorted_rows = [&](int64_t columns) { return temporary(x.dtype, routing.slot_count, columns, launch); };
  const MatrixView pre = sorted_rows(first.rows), hidden = sorted_rows(second.columns),
                   results = sorted_rows(second.rows);
  if (launch.sizing()) return;
  const int routed = routing.sort();

  Product to_pre(pre, x, first, routing.groups(Groups::kRows, true));
  Product to_results(results, hidden, second, routing.groups(Groups::kRows, false));
  to_pre.bias = MatrixView::of_vectors(args.b1), to_results.bias = MatrixView::of_vectors(args.b2);
  multiply(to_pre, launch);
  save_by_slot(routing, pre, MatrixView::of_rows(args.pre), launch);
  activate(Activation::of_experts(args), Halves::of_packed(pre, args.interleaved), hidden.with_rows(0, routed), launch);
  multiply(to_results, launch);
  sum_slots(routing, results, true, MatrixView::of_rows(args.y), launch);
}

void float_experts_backward(const FloatExpertsBackwardArgs& args, Launch& launch) {
  const MatrixView x = MatrixView::of(args.x), grad_y = MatrixView::of(args.grad_y);
  const MatrixView first = weight_of(args, args.w1), second = weight_of(args, args.w2);
  const TensorRows pre(args.pre, launch);
  const Routing routing(args.topk_ids, args.topk_weights, first.groups, launch);
  auto sorted_rows = [&](int64_t columns) { return temporary(x.dtype, routing.slot_count, columns, launch); };
  const MatrixView grad_pre = sorted_rows(first.rows), hidden = sorted_rows(second.columns);
  const MatrixView grad_rows = args.grad_x ? sorted_rows(x.columns) : MatrixView();
  float* const dots = launch.take<float>(routing.slot_count);
  if (launch.sizing()) return;
  pre.prepare();
  const int routed = routing.sort();

  const Groups sorted = routing.groups(Groups::kRows, false), gathered = routing.groups(Groups::kDepth, true);
  multiply({hidden, grad_y, second.transposed(), routing.groups(Groups::kRows, true)}, launch);
  differentiate(Activation::of_experts(args), Halves::of_packed(pre, args.interleaved), hidden.with_rows(0, routed),
                Halves::of_packed(grad_pre, args.interleaved), {routing.slots, routing.weights, dots}, launch);
  if (args.grad_topk_weights) {
    write_weight_gradients(routing, dots, grad_y, MatrixView::of_vectors(args.b2),
                           MatrixView::of(args.grad_topk_weights), launch);
  }
  sum_rows(grad_pre, MatrixView::of_rows(args.grad_b1), sorted, nullptr, launch);
  sum_rows(grad_y, MatrixView::of_rows(args.grad_b2), gathered, routing.weights, launch);
  multiply({weight_of(args, args.grad_w2), grad_y.transposed(), hidden.transposed(), gathered}, launch);
  multiply({weight_of(args, args.grad_w1).transposed(), x.transposed(), grad_pre.transposed(), gathered}, launch);
  multiply({grad_rows, grad_pre, first.transposed(), sorted}, launch);
  sum_slots(routing, grad_rows, false, MatrixView::of_rows(args.grad_x), launch);
}

}  // namespace lightop::mlp::LIGHTOP_ISA
