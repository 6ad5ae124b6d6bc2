// Row norms on the GPU: lays out the workspace and chooses between the resident and streaming kernels.
#include "generated/row_norm_args.h"
#include "generated/row_norm_backward_args.h"
#include "gpu/resident_rows.cuh"
#include "gpu/row_ring.cuh"
#include "row_norm/gpu/problem.cuh"

namespace lightop::row_norm::gpu {
namespace {

std::optional<RowPlan> best_plan(int64_t rows, int64_t width, Dtype dtype, RowTraffic traffic, const Launch& launch) {
  if (dtype == kMixedDtypes) return plan_rows(rows, width, &kMixedShare, 1, traffic, device_of(launch));
  return plan_rows(rows, width, kUniformShares, uniform_share_count(traffic.tensors == 1), traffic, device_of(launch));
}

// Returns false if it has done nothing.
template <class Problem>
bool try_resident(const Problem& problem, const std::optional<RowPlan>& plan, Matrices activations,
                  const Launch& launch) {
  if (!can_stay_resident(plan, activations, problem.masks.drops_elements ? &problem.masks.global : nullptr))
    return false;
  with_uniform_dtype(activations, [&](auto dtype) { enqueue_resident<dtype()>(problem, *plan, launch); });
  return true;
}

}  // namespace

void row_norm(const RowNormArgs& args, Launch& launch) {
  const int64_t rows = args.x.rows(), width = args.x.size(-1);
  if (rows == 0 || width == 0) {
    fill_zero(args.stats, launch);
    return;
  }
  const AsMatrix x(args.x, launch), residual(args.residual, launch);
  const RowNormForward problem{rows,
                               width,
                               Scaling(args, width),
                               args.eps,
                               args.centered,
                               args.weight ? args.weight_offset : 0,
                               x.matrix(),
                               residual.matrix(),
                               dense_matrix(args.y),
                               dense_matrix(args.sum),
                               Vector(args.input_bias),
                               Vector(args.weight),
                               Vector(args.bias),
                               args.stats.data<float>(),
                               Masks(args, args.x, launch.context(), /*whole_rows=*/true)};
  const Matrices activations = {problem.x, problem.residual, problem.y, problem.sum};
  const auto plan = best_plan(rows, width, uniform_dtype(activations), {args.residual ? 2 : 1, false}, launch);
  // Only run time knows the addresses, so the workspace must serve either kind of kernel.
  float* scratch = launch.take<float>(streaming_scratch_floats(rows, width));
  if (launch.sizing()) return;

  x.prepare(launch);
  residual.prepare(launch);
  if (!try_resident(problem, plan, activations, launch)) enqueue_streaming(problem, scratch, launch);
}

void row_norm_backward(const RowNormBackwardArgs& args, Launch& launch) {
  const Tensor& saved_tensor = args.sum ? args.sum : args.x;
  const int64_t rows = saved_tensor.rows(), width = saved_tensor.size(-1);
  if (rows == 0 || width == 0) {
    for (const Tensor& sum : {args.grad_input_bias, args.grad_weight, args.grad_bias}) fill_zero(sum, launch);
    return;
  }
  const AsMatrix saved(saved_tensor, launch), stats(args.stats, launch);
  const AsMatrix grad_y(args.grad_y, launch), grad_sum(args.grad_sum, launch);
  // An absent grad_y is one row of zeros, repeated.
  const int64_t zero_bytes = args.grad_y ? 0 : width * float_bytes(saved_tensor.dtype());
  const Matrix zeros{launch.take<char>(zero_bytes), 0, saved_tensor.dtype()};
  RowNormBackward problem{rows,
                          width,
                          Scaling(args, width),
                          args.centered,
                          !args.sum,
                          saved.matrix(),
                          stats.matrix(),
                          args.grad_y ? grad_y.matrix() : zeros,
                          grad_sum.matrix(),
                          dense_matrix(args.grad_x),
                          dense_matrix(args.grad_residual),
                          Vector(args.weight),
                          {},
                          {},
                          {},
                          Masks(args, saved_tensor, launch.context(), /*whole_rows=*/true),
                          args.weight ? args.weight_offset : 0};
  const Matrices activations = {problem.saved, problem.grad_y, problem.grad_sum, problem.grad_x, problem.grad_residual};
  const auto plan = best_plan(rows, width, uniform_dtype(activations), {args.grad_sum ? 3 : 2, true}, launch);
  const int bands = streaming_partial_rows(rows, width, device_of(launch));
  const int max_partial_rows = std::max(bands, plan ? plan->partial_rows : 0);
  problem.grad_input_bias = ColumnSum(args.grad_input_bias, max_partial_rows, launch);
  problem.grad_weight = ColumnSum(args.grad_weight, max_partial_rows, launch);
  problem.grad_bias = ColumnSum(args.grad_bias, max_partial_rows, launch);
  float* scratch = launch.take<float>(streaming_scratch_floats(rows, width));
  if (launch.sizing()) return;

  for (const AsMatrix* input : {&saved, &stats, &grad_y, &grad_sum}) input->prepare(launch);
  fill_zero(zeros.data, zero_bytes, launch);
  const bool resident = fits_ring_scalars(problem.stats) && try_resident(problem, plan, activations, launch);
  if (!resident) enqueue_streaming(problem, scratch, launch);
  finish_column_sums({problem.grad_input_bias, problem.grad_weight, problem.grad_bias},
                     resident ? plan->partial_rows : bands, width, launch);
}

}  // namespace lightop::row_norm::gpu
