// What both directions of the channel norms' CPU kernels do alike.
#pragma once

#include "channel_norm/cpu/strips.h"
#include "generated/act_enum.h"
#include "simd/dense.h"

namespace lightop::channel_norm::LIGHTOP_ISA {

inline Dense dense_activation(const ChannelShape& shape, const Tensor& tensor, Launch& launch) {
  const View view = shape.in_order(tensor);
  return {view.tensor(), launch};
}

struct AffineBuffers {
  ShortTileBuffer mean, gain, bias;
};

// The map from u to z, for a strip's runs.
template <class Strip>
struct Affine {
  LIGHTOP_INLINE Affine(const Strip& strip, const float* stats, const float* weight, const float* biases,
                        AffineBuffers& buffers)
      : mean(strip.spread(buffers.mean, [=](Line line) { return stats[2 * line.set]; })),
        gain(strip.spread(buffers.gain, [=](Line line) { return stats[2 * line.set + 1] * weight[line.channel]; })),
        bias(strip.spread(buffers.bias, [=](Line line) { return biases[line.channel]; })) {}

  template <class Step>
  LIGHTOP_INLINE Vec z(Step s, const float* u, const float* residual) const {
    const Vec normalised = (s.load(u) - mean(s)) * gain(s) + bias(s);
    return residual ? normalised + s.load(residual) : normalised;
  }

  typename Strip::Spread mean, gain, bias;
};

// ReLU costs less than a pass over a tile does, so kernels apply it on the spot.
inline bool needs_own_pass(Act act) { return act != Act::kIdentity && act != Act::kRelu; }

}  // namespace lightop::channel_norm::LIGHTOP_ISA
