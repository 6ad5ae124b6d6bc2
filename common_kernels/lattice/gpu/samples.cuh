// What the kernels of a loss know about each sample, and how the samples' losses are added up.
#pragma once

#include "gpu/launch.cuh"
#include "gpu/matrix.cuh"
#include "lattice/gpu/wide.cuh"
#include "lattice/problem.h"
#include "runtime/error.h"

namespace lightop::lattice::gpu {

struct Sample {
  LIGHTOP_DEVICE float loss() const { return is_valid && is_sound ? likelihood.negative_log() : NAN; }

  // What a frame's gradient is multiplied by: 1, or else 0 or NaN for all of it.
  LIGHTOP_DEVICE float gradient_weight(bool is_padding, bool zero_infinity = false) const {
    if (!is_valid) return NAN;
    if (is_padding) return 0;
    return !is_sound ? NAN : likelihood.exponent > -INFINITY ? 1 : zero_infinity ? 0 : NAN;
  }

  int frames, labels;  // none if it is invalid
  int64_t first_column;
  Wide likelihood;
  int is_valid;
  int is_sound;  // until one of its rows turns out to have no softmax
};

// Samples, frames, labels and classes are each counted in 32 bits.
inline void require_loss_extents(std::initializer_list<int64_t> extents) {
  constexpr int64_t kMostExtent = (int64_t{1} << 30) - 1;
  if (std::max(extents) > kMostExtent) fail(LIGHTOP_UNSUPPORTED, "on CUDA, no axis may be longer than ", kMostExtent);
}

struct Reduction {
  bool mean, divides_by_labels, zero_infinity;
};

void enqueue_losses(const Sample* samples, Reduction reduction, const Tensor& losses, const Tensor& loss,
                    const Launch& launch);

// The gradients that come in for `losses` and `loss`.
struct Incoming {
  template <class Args>
  Incoming(const Args& args, int sample_axis, const Launch& launch)
      : each(args.grad_losses),
        reduced(args.grad_loss.data(), 0, args.grad_loss.dtype()),
        mean(args.mean),
        samples(samples_in_mean(launch.context(), sample_axis, args.logits.size(sample_axis))) {}

  LIGHTOP_DEVICE float factor(int sample, int64_t labels = 0) const {
    return each.value(each.load_one(sample)) +
           reduced.value(reduced.load_one(0)) * weight_in_loss(mean, samples, labels);
  }

  Vector each, reduced;
  bool mean;
  int64_t samples;
};

}  // namespace lightop::lattice::gpu
