// What the CPU and GPU kernels of group norm and batch norm agree on.
//
// With u = celu(x) or x, and n = (u - mean) * rstd within each set of elements,
//   y = act(z),   z = n * weight + bias + residual.
// With d = grad_y * act'(z), which is also the residual's gradient, and g = d * weight, backward is
//   grad_x = rstd * (g - mean(g) - n * mean(g * n)) * du/dx,     without the means if the statistics are frozen.
// A ReLU's slope also follows from y, so some ops keep that in place of the residual, or of a frozen norm's x.
// Both means, and the parameters' gradients, follow from each channel's sums of d and d * n.
#pragma once

#include "runtime/view.h"

namespace lightop::channel_norm {

// Batch norm is a group norm of one sample, with a group for each channel. A set is one group of one sample, and
// a line is one channel's elements in one sample. Kernels see dense memory in one of two orders:
//   planar       [samples, planes, channels, plane_size]
//   interleaved  [samples, line_size, channels]
struct ChannelShape {
  template <class Args>
  ChannelShape(const Args& args, const Tensor& x)
      : samples(args.across_batch ? 1 : x.size(0)),
        planes(args.across_batch ? x.size(0) : 1),
        channels(x.size(args.channel_axis)),
        groups(args.across_batch ? channels : args.num_groups),
        group_channels(groups > 0 ? channels / groups : 0),
        moves_channels(args.channels_last) {
    for (int axis = 2; axis < x.rank(); ++axis) plane_size *= x.size(args.channel_axis == 1 ? axis : axis - 1);
    line_size = planes * plane_size;
    // Where the orders are the same, the one with longer runs wins.
    interleaved = plane_size == 1 || (channels > 1 && (args.channel_axis != 1 || args.channels_last));
  }

  LIGHTOP_HOST_DEVICE int64_t sets() const { return samples * groups; }
  LIGHTOP_HOST_DEVICE int64_t set_size() const { return group_channels * line_size; }
  bool is_empty() const { return samples * channels * line_size == 0; }

  // An activation with its axes in that order.
  View in_order(const Tensor& tensor) const { return moves_channels ? View(tensor).with_axis_last(1) : View(tensor); }

  int64_t samples, planes, channels, groups, group_channels, plane_size = 1, line_size;
  bool moves_channels, interleaved;
};

// What backward reads in the places of x and of the residual. It has y in the last of them that is present.
struct SavedActivations {
  template <class Args>
  explicit SavedActivations(const Args& args)
      : x(args.x ? args.x : args.y), residual(args.x && args.y ? args.y : args.residual) {}

  Tensor x, residual;
};

// How a batch's statistics enter the running ones.
struct RunningUpdate {
  template <class Args>
  RunningUpdate(const Args& args, const ChannelShape& shape)
      : momentum(args.momentum),
        correction(args.unbiased_running_var && shape.line_size > 1 ? shape.line_size / (shape.line_size - 1.0) : 1) {}

  LIGHTOP_HOST_DEVICE float mean(float running, float batch) const {
    return running * (1 - momentum) + batch * momentum;
  }
  LIGHTOP_HOST_DEVICE float variance(float running, float batch) const { return mean(running, batch * correction); }

  float momentum, correction;
};

}  // namespace lightop::channel_norm
