// Softmax on the GPU: lays out the workspace and chooses among the short-row, resident, streaming and column kernels.
#include "generated/softmax_args.h"
#include "generated/softmax_backward_args.h"
#include "gpu/resident_rows.cuh"
#include "gpu/row_ring.cuh"
#include "softmax/gpu/bias_gradient.cuh"
#include "softmax/gpu/problem.cuh"

namespace lightop::softmax::gpu {
namespace {

// Returns false if it has done nothing.
template <class Problem>
bool try_resident(const Problem& p, Matrices activations, RowTraffic traffic, const Launch& launch) {
  const bool mixed = uniform_dtype(activations) == kMixedDtypes;
  const RowShare* shares = mixed ? &kMixedShare : p.builds_logits() ? kAttentionShares : kPlainShares;
  const bool needs_cluster = p.width > kPlainShares[1].elements * kPlainShares[1].max_threads;
  const int share_count =
      mixed ? 1 : softmax_share_count(p.builds_logits(), needs_cluster && std::is_same_v<Problem, SoftmaxForward>);
  traffic.parameters = false;
  traffic.is_issue_bound = p.attention.dropout.active;
  const auto plan = plan_rows(p.rows, p.width, shares, share_count, traffic, device_of(launch));
  if (!can_stay_resident(plan, activations, p.attention.dropout.active ? &p.attention.global : nullptr)) return false;
  with_uniform_dtype(activations, [&](auto dtype) { enqueue_resident<dtype()>(p, *plan, launch); });
  return true;
}

// Only run time knows the addresses, so the workspace must serve either kind of kernel.
float2* take_records(const SoftmaxShape& shape, Launch& launch) {
  return launch.take<float2>(softmax_record_count(shape.batches, shape.keys, device_of(launch)));
}

AsMatrix as_rows(const SoftmaxShape& shape, const Tensor& tensor, Launch& launch) {
  const View view = shape.as_rows(tensor);
  return {view.tensor(), launch};
}

}  // namespace

void softmax(const SoftmaxArgs& args, Launch& launch) {
  const Attention attention(args, args.x, launch.context());
  if (args.x.elements() == 0) return fill_zero(args.stats, launch);
  const SoftmaxShape shape(args.x, args.dim);
  if (shape.columns != 1) return softmax_columns(shape, args.logarithm, args.x, {}, args.y, launch);
  const AsMatrix x = as_rows(shape, args.x, launch), y = as_rows(shape, args.y, launch);
  float2* records = take_records(shape, launch);
  if (launch.sizing()) return;

  x.prepare(launch);
  const SoftmaxForward p{shape.batches, shape.keys, args.logarithm,           args.attention,
                         x.matrix(),    y.matrix(), args.stats.data<float>(), attention};
  if (!try_short_rows(p, launch) && !try_resident(p, {p.x, p.y}, {1, false}, launch))
    enqueue_streaming(p, records, launch);
}

void softmax_backward(const SoftmaxBackwardArgs& args, Launch& launch) {
  const Attention attention(args, args.grad_y, launch.context());
  if (args.grad_y.elements() == 0) return fill_zero(args.grad_bias, launch);
  if (!args.grad_x && !args.grad_bias) return;
  const SoftmaxShape shape(args.grad_y, args.dim);
  if (shape.columns != 1) return softmax_columns(shape, args.logarithm, args.y, args.grad_y, args.grad_x, launch);
  const AsMatrix saved = as_rows(shape, args.y ? args.y : args.x, launch), stats(args.stats, launch);
  const AsMatrix grad_y = as_rows(shape, args.grad_y, launch), grad_x = as_rows(shape, args.grad_x, launch);
  const BiasGradient grad_bias(args.grad_bias, args.grad_y, launch);
  float2* records = take_records(shape, launch);
  if (launch.sizing()) return;

  for (const AsMatrix* input : {&saved, &stats, &grad_y}) input->prepare(launch);
  const SoftmaxBackward p{shape.batches,   shape.keys,      args.logarithm,          saved.matrix(), stats.matrix(),
                          grad_y.matrix(), grad_x.matrix(), grad_bias.grad_logits(), attention};
  const RowTraffic traffic{2, static_cast<bool>(p.stats)};
  const bool done = try_short_rows(p, launch) || ((!p.stats || fits_ring_scalars(p.stats)) &&
                                                  try_resident(p, {p.saved, p.grad_y, p.grad_x}, traffic, launch));
  if (!done) enqueue_streaming(p, records, launch);
  grad_bias.finish(launch);
}

}  // namespace lightop::softmax::gpu
