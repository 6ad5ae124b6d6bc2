// A channel norm as its GPU kernels see it, and the two kinds of kernel that can run it.
#pragma once

#include "channel_norm/problem.h"
#include "generated/act_enum.h"
#include "gpu/column_sums.cuh"
#include "runtime/moments.h"

namespace lightop::channel_norm::gpu {

using namespace lightop::gpu;

// Activations are dense.
struct ChannelNorm {
  ChannelShape shape;
  float inverse_set_size;
  bool frozen, celu;
  Act act;
  float act_param, alpha;
  Matrix x, residual;
  Vector weight, bias;
  float* stats;  // [sets, 2]. Frozen ones may be absent, and are then 0 and 1

  // Whether the kernel needs code for more than the usual activations.
  bool is_unusual() const { return celu || (act != Act::kIdentity && act != Act::kRelu && act != Act::kSilu); }
};

struct ChannelNormForward : ChannelNorm {
  float eps;
  Matrix y;
  Vector running_mean, running_var;
  RunningUpdate update;

  bool needs_sums() const { return !frozen; }
};

struct ChannelNormBackward : ChannelNorm {
  Matrix grad_y, grad_x, grad_residual;
  Vector grad_weight, grad_bias;
  bool has_y;              // as in SavedActivations
  bool sets_are_channels;  // so their merged sums are the parameters' gradients

  LIGHTOP_HOST_DEVICE bool needs_sums() const { return !frozen || grad_weight || grad_bias; }
  LIGHTOP_HOST_DEVICE bool leaves_partial_rows() const { return (grad_weight || grad_bias) && !sets_are_channels; }
};

// Each channel's sums of d and of d * n, in partial rows.
struct ChannelSums {
  ChannelSums(const ChannelNormBackward& p, int64_t max_rows, Launch& launch) {
    if (!p.leaves_partial_rows()) return;
    auto prepare = [&](ColumnSum& sum, const Vector& output) {
      sum.partials = launch.take<float>(max_rows * ColumnSum::pitch(p.shape.channels));
      sum.output = {output.data, 0, output.dtype};
    };
    prepare(plain, p.grad_bias), prepare(times_n, p.grad_weight);
  }

  LIGHTOP_DEVICE void leave(int64_t row, int64_t channel, int64_t channels, float d, float dn) const {
    plain.partial(row, channel, channels) = d, times_n.partial(row, channel, channels) = dn;
  }

  ColumnSum plain, times_n;
};

// A batch norm whose planes are short and no whole chunks is better seen as interleaved: each sample is a row, in
// which a channel has a plane's worth of columns.
inline bool runs_interleaved(const ChannelShape& shape) {
  constexpr int kFewestRows = 16, kLongestPlane = 1024, kSmallProblem = 4 << 20;
  // Half chunks do well enough while the time is mostly latency.
  const int chunk_size = shape.sets() * shape.set_size() < kSmallProblem ? 4 : 8;
  return shape.interleaved ||
         (shape.planes >= kFewestRows && shape.plane_size <= kLongestPlane && shape.plane_size % chunk_size != 0);
}

inline int64_t columns_per_channel(const ChannelShape& shape) { return shape.interleaved ? 1 : shape.plane_size; }

// These take their own workspace and, unless the launch is only sizing, enqueue their kernels.
void run_planar(const ChannelNormForward& problem, Launch& launch);
void run_planar(const ChannelNormBackward& problem, Launch& launch);
void run_interleaved(const ChannelNormForward& problem, Launch& launch);
void run_interleaved(const ChannelNormBackward& problem, Launch& launch);

}  // namespace lightop::channel_norm::gpu
