// A channel norm as its GPU kernels see it, and the two kinds of kernel that can run it.
#pragma once

#include "channel_norm/problem.h"
#include "gpu/column_sums.cuh"
#include "runtime/moments.h"

namespace lightop::gpu {

// Activations are dense. Their rows are planes in planar order, and positions in interleaved order.
struct ChannelNorm {
  ChannelShape shape;
  float inverse_set_size;
  bool frozen, celu;
  int act;
  float act_param, alpha;
  Matrix x, residual;
  Vector weight, bias;
  float* stats;  // [sets, 2]

  // Whether the kernel needs code for more than the usual activations.
  bool is_unusual() const {
    return celu || (act != LIGHTOP_ACT_IDENTITY && act != LIGHTOP_ACT_RELU && act != LIGHTOP_ACT_SILU);
  }
};

struct ChannelNormForward : ChannelNorm {
  float eps;
  Matrix y;
  Vector running_mean, running_var;
  RunningUpdate update;
};

struct ChannelNormBackward : ChannelNorm {
  Matrix grad_y, grad_x, grad_residual;
  Vector grad_weight, grad_bias;

  // Where a set is a whole channel, its sums are the parameters' gradients.
  LIGHTOP_HOST_DEVICE bool sets_are_channels() const { return shape.samples == 1 && shape.group_channels == 1; }
  LIGHTOP_HOST_DEVICE bool needs_sums() const { return !frozen || grad_weight || grad_bias; }
};

// Each channel's sums of d and of d * n, in partial rows.
struct ChannelSums {
  ChannelSums(const ChannelNormBackward& p, int64_t max_rows, Launch& launch) {
    auto prepare = [&](ColumnSum& sum, const Vector& output) {
      sum.partials = launch.take<float>(max_rows * ColumnSum::pitch(p.shape.channels));
      sum.output = {output.data, 0, output.dtype};
    };
    prepare(plain, p.grad_bias), prepare(times_n, p.grad_weight);
  }

  ColumnSum plain, times_n;
};

// These take their own workspace and, unless the launch is only sizing, enqueue their kernels.
void run_planar(const ChannelNormForward& problem, Launch& launch);
void run_planar(const ChannelNormBackward& problem, Launch& launch);
void run_interleaved(const ChannelNormForward& problem, Launch& launch);
void run_interleaved(const ChannelNormBackward& problem, Launch& launch);

}  // namespace lightop::gpu
