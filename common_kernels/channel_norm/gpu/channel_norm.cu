// Group norm and batch norm on the GPU: makes the tensors dense, and chooses the kernels for their order.
#include "channel_norm/gpu/problem.cuh"
#include "generated/channel_norm_args.h"
#include "generated/channel_norm_backward_args.h"
#include "gpu/launch.cuh"

namespace lightop::channel_norm::gpu {
namespace {

// Enqueues the copy that a tensor needs, if any. Workspace that is taken later may yet prove too small, but by
// then no output has been written.
Matrix dense_activation(const ChannelShape& shape, const Tensor& tensor, Launch& launch) {
  const View view = shape.in_order(tensor);
  const AsMatrix dense(view.tensor(), launch, AsMatrix::kDense);
  if (!launch.sizing()) dense.prepare(launch);
  // The planar kernels count elements, not rows.
  return dense.with_width(runs_interleaved(shape) ? shape.channels * columns_per_channel(shape) : 0);
}

template <class Args>
ChannelNorm common_part(const Args& args, const ChannelShape& shape, const Tensor& x, const Tensor& residual,
                        float* stats, Launch& launch) {
  return {shape,
          static_cast<float>(1.0 / shape.set_size()),
          args.frozen,
          args.celu,
          args.act,
          args.act_param,
          args.alpha,
          dense_activation(shape, x, launch),
          dense_activation(shape, residual, launch),
          Vector(args.weight),
          Vector(args.bias),
          stats};
}

}  // namespace

void channel_norm(const ChannelNormArgs& args, Launch& launch) {
  const ChannelShape shape(args, args.x);
  if (shape.is_empty()) return fill_zero(args.stats, launch);
  float* stats = args.stats || args.frozen ? args.stats.data<float>() : launch.take<float>(2 * shape.sets());
  const ChannelNormForward p{common_part(args, shape, args.x, args.residual, stats, launch),
                             args.eps,
                             dense_activation(shape, args.y, launch),
                             Vector(args.running_mean),
                             Vector(args.running_var),
                             RunningUpdate(args, shape)};
  runs_interleaved(shape) ? run_interleaved(p, launch) : run_planar(p, launch);
}

void channel_norm_backward(const ChannelNormBackwardArgs& args, Launch& launch) {
  const ChannelShape shape(args, args.grad_y);
  if (shape.is_empty()) {
    fill_zero(args.grad_weight, launch), fill_zero(args.grad_bias, launch);
    return;
  }
  if (!args.grad_x && !args.grad_residual && !args.grad_weight && !args.grad_bias) return;
  const AsMatrix stats(args.stats, launch, AsMatrix::kDense);
  if (!launch.sizing()) stats.prepare(launch);
  const SavedActivations saved(args);
  // Frozen planes are swept once, by blocks that each have part of a channel.
  const bool sets_are_channels =
      shape.samples == 1 && shape.group_channels == 1 && (!args.frozen || runs_interleaved(shape));
  const ChannelNormBackward p{
      common_part(args, shape, saved.x, saved.residual, reinterpret_cast<float*>(stats.matrix().data), launch),
      dense_activation(shape, args.grad_y, launch),
      dense_activation(shape, args.grad_x, launch),
      dense_activation(shape, args.grad_residual, launch),
      Vector(args.grad_weight),
      Vector(args.grad_bias),
      static_cast<bool>(args.y),
      sets_are_channels};
  runs_interleaved(shape) ? run_interleaved(p, launch) : run_planar(p, launch);
}

}  // namespace lightop::channel_norm::gpu
