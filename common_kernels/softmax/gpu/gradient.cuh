// The arithmetic of softmax's backward, on a chunk. With `logarithm`, `p` holds the probabilities' logarithms.
#pragma once

#include "gpu/math.cuh"

namespace lightop::softmax::gpu {

using namespace lightop::gpu;

// The chunk's share of the sum that logit_gradient needs.
template <int kSize>
LIGHTOP_DEVICE float projection(bool logarithm, const Chunk<kSize>& p, const Chunk<kSize>& g) {
  float sum = 0;
  unrolled<kSize>([&](int i) { sum += (logarithm ? 1.f : p[i]) * g[i]; });
  return sum;
}

template <int kSize>
LIGHTOP_DEVICE Chunk<kSize> logit_gradient(bool logarithm, const Chunk<kSize>& p, const Chunk<kSize>& g,
                                           const Chunk<kSize>& sum) {
  Chunk<kSize> grad;
  if (logarithm) {
    unrolled<kSize>([&](int i) { grad[i] = g[i] - Math::exp(p[i]) * sum[i]; });
  } else {
    unrolled<kSize>([&](int i) { grad[i] = p[i] * (g[i] - sum[i]); });
  }
  return grad;
}

}  // namespace lightop::softmax::gpu
