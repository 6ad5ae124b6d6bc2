// The channel norms' arithmetic on the GPU, for a chunk and for a set. channel_norm/problem.h has the formulas.
#pragma once

#include "channel_norm/gpu/problem.cuh"
#include "gpu/chunk_queue.cuh"
#include "gpu/launch.cuh"
#include "gpu/math.cuh"

namespace lightop::channel_norm::gpu {

// z = (u - mean) * gain + bias, for each element of a chunk.
template <int kSize>
struct Affine {
  Chunk<kSize> mean, gain, bias;
};

// Kernels for the usual activations carry no code for the others, and need fewer registers.
template <class ChunkBuild, bool kUnusual>
struct Elements {
  using Build = ChunkBuild;
  static constexpr int kSize = Build::kSize;
  static constexpr bool kIsUnusual = kUnusual;
  using Values = Chunk<kSize>;
  using Raw = RawChunk<kSize>;
  using Single = Elements<typename Build::Single, kUnusual>;
  using Acts = std::conditional_t<kUnusual, EveryAct, Choices<Act::kRelu, Act::kSilu, Act::kIdentity>>;

  struct Terms {
    Values deviation, d, celu_slope;  // the first is u - mean
  };

  // Forward's inputs are x and the residual. Backward has grad_y between them.
  using ForwardInputs = RawChunks<kSize, 2>;
  using BackwardInputs = RawChunks<kSize, 3>;

  template <int kAhead>
  LIGHTOP_DEVICE static auto queue(const ChannelNormForward& p, const QueuePlan& plan, const Strand<>& strand) {
    const Matrix* inputs[] = {&p.x, &p.residual};
    return ChunkQueue<Build, kAhead, 1, 1, true>(plan, strand, inputs);
  }
  template <int kAhead>
  LIGHTOP_DEVICE static auto queue(const ChannelNormBackward& p, const QueuePlan& plan, const Strand<>& strand) {
    const Matrix* inputs[] = {&p.x, &p.grad_y, &p.residual};
    return ChunkQueue<Build, kAhead, 1, 2, true>(plan, strand, inputs);
  }

  LIGHTOP_DEVICE static Activated<Values> u(const ChannelNorm& p, const Raw& raw) {
    const Values x = Build::unpack(p.x, raw);
    if (!kUnusual || !p.celu) return {x, filled<kSize>(1)};
    const float inverse_alpha = Math::reciprocal(p.alpha);
    return for_each_element(x, [&](float value) { return Activations<Math>::celu(value, p.alpha, inverse_alpha); });
  }

  LIGHTOP_DEVICE static void write_y(const ChannelNormForward& p, Spot<1> spot, const ForwardInputs& inputs,
                                     const Affine<kSize>& affine) {
    const Values deviation = minus_mean(u(p, inputs[0]).value, affine);
    Build::store(p.y, spot[0], activated(Acts{}, p.act, z(p, deviation, inputs[1], affine), p.act_param).value);
  }

  LIGHTOP_DEVICE static Terms terms(const ChannelNormBackward& p, const BackwardInputs& inputs,
                                    const Affine<kSize>& affine) {
    const Activated<Values> before = u(p, inputs[0]);
    Terms terms{minus_mean(before.value, affine), Build::unpack(p.grad_y, inputs[1]), before.slope};
    const Values at = !p.has_y     ? z(p, terms.deviation, inputs[2], affine)
                      : p.residual ? Build::unpack(p.residual, inputs[2])
                                   : before.value;
    multiply(terms.d, activated(Acts{}, p.act, at, p.act_param).slope);
    return terms;
  }

  // They need no sums, so the sweep that takes those writes them too.
  LIGHTOP_DEVICE static void write_frozen_gradients(const ChannelNormBackward& p, Spot<1> spot, Values d,
                                                    const Affine<kSize>& affine) {
    Build::store(p.grad_residual, spot[0], d);
    multiply(d, affine.gain);
    Build::store(p.grad_x, spot[0], d);
  }

  // `shift` and `tilt` are those of finish_set.
  LIGHTOP_DEVICE static void write_gradients(const ChannelNormBackward& p, Spot<1> spot, const BackwardInputs& inputs,
                                             const Affine<kSize>& affine, const Values& shift, const Values& tilt) {
    const Terms own = terms(p, inputs, affine);
    Build::store(p.grad_residual, spot[0], own.d);
    Values grad = own.d;
    multiply(grad, affine.gain);
    if (!p.frozen) unrolled<kSize>([&](int i) { grad[i] = grad[i] - shift[i] - own.deviation[i] * tilt[i]; });
    if (kUnusual) multiply(grad, own.celu_slope);
    Build::store(p.grad_x, spot[0], grad);
  }

 private:
  LIGHTOP_DEVICE static Values minus_mean(Values u, const Affine<kSize>& affine) {
    unrolled<kSize>([&](int i) { u[i] -= affine.mean[i]; });
    return u;
  }

  // Backward must find z on the same side of a kink as forward did, hence the explicit fmaf.
  LIGHTOP_DEVICE static Values z(const ChannelNorm& p, const Values& deviation, const Raw& residual,
                                 const Affine<kSize>& affine) {
    Values z;
    unrolled<kSize>([&](int i) { z[i] = fmaf(deviation[i], affine.gain[i], affine.bias[i]); });
    if (p.residual) add(z, Build::unpack(p.residual, residual));
    return z;
  }
};

// Calls body(Elements{}) with the build that suits the problem.
template <class Body>
void with_elements(const ChannelNorm& p, int chunk_size, Body body) {
  with_chunk_build(chunk_size, p.x.dtype, [&](auto build) {
    using Build = decltype(build);
    p.is_unusual() ? body(Elements<Build, true>{}) : body(Elements<Build, false>{});
  });
}

using lightop::gpu::widest_chunk;
inline int widest_chunk(int64_t run, const ChannelNormForward& p) { return widest_chunk(run, {p.x, p.residual, p.y}); }
inline int widest_chunk(int64_t run, const ChannelNormBackward& p) {
  return widest_chunk(run, {p.x, p.residual, p.grad_y, p.grad_x, p.grad_residual});
}

inline int input_count(const ChannelNormForward& p, Phases phases) {
  return p.residual && phases != Phases::kMeasure ? 2 : 1;
}
inline int input_count(const ChannelNormBackward& p, Phases) { return p.residual ? 3 : 2; }

// Moves the pivot to the mean, which keeps later sums about it from cancelling.
LIGHTOP_DEVICE Moments<float> recentred(const Moments<float>& moments) {
  return moments.about(moments.mean(Math::reciprocal(fmaxf(moments.count, 1))));
}

// Doing that whenever the count has doubled is enough.
LIGHTOP_DEVICE bool is_power_of_two(float count) { return (__float_as_uint(count) & 0x7FFFFF) == 0; }

// Merges the moments of several threads. sum(a, b) adds two values up over those threads.
template <class Sum>
LIGHTOP_DEVICE Moments<float> merge_threads(const Moments<float>& own, Sum sum) {
  float total = own.pivot * own.count + own.sum, count = own.count;
  sum(total, count);
  Moments<float> merged = own.about(total * Math::reciprocal(fmaxf(count, 1)));
  sum(merged.sum, merged.squares);
  merged.count = count;
  return merged;
}

LIGHTOP_DEVICE void absorb(Moments<float>& total, const Moments<float>& record) {
  if (total.count == 0) total.pivot = record.pivot;
  total.add(record);
  total = recentred(total);
}

LIGHTOP_DEVICE float2 saved_statistics(const ChannelNorm& p, int64_t set) {
  return p.stats ? float2{p.stats[2 * set], p.stats[2 * set + 1]} : float2{0, 1};
}

// Loading is apart from use, so that a kernel need not wait for it.
struct RunningValues {
  RawChunk<1> mean, variance;
};

LIGHTOP_DEVICE RunningValues load_running(const ChannelNormForward& p, int64_t set) {
  return {p.running_mean.load_one(set), p.running_var.load_one(set)};
}

// A set's mean and rstd. One thread must be the `recorder`, and saves them. Frozen statistics need no `moments`.
LIGHTOP_DEVICE float2 finish_set(const ChannelNormForward& p, int64_t set, const Moments<float>& moments,
                                 const RunningValues& running, bool recorder) {
  const float old_mean = p.running_mean.value(running.mean), old_variance = p.running_var.value(running.variance);
  const float mean = p.frozen ? old_mean : moments.mean(p.inverse_set_size);
  const float variance = p.frozen ? old_variance : moments.variance(p.inverse_set_size);
  const float rstd = p.frozen && !p.running_var ? 1 : rsqrtf(variance + p.eps);
  if (recorder && p.stats) p.stats[2 * set] = mean, p.stats[2 * set + 1] = rstd;
  if (recorder && !p.frozen) {
    p.running_mean.set(set, p.update.mean(old_mean, mean));
    p.running_var.set(set, p.update.variance(old_variance, variance));
  }
  return {mean, rstd};
}

// Over some of a set: the sums of g and g * n or, where sets are channels, of d and d * n.
LIGHTOP_DEVICE float2 set_sums(const ChannelNormBackward& p, float d, float dn, float weight) {
  return p.sets_are_channels ? float2{d, dn} : float2{d * weight, dn * weight};
}

// The shift and the tilt in  grad_u = d * gain - shift - (u - mean) * tilt. `weight` is that of one of the set's
// channels.
LIGHTOP_DEVICE float2 finish_set(const ChannelNormBackward& p, int64_t set, float2 sums, float rstd, float weight,
                                 bool recorder) {
  if (recorder && p.sets_are_channels) p.grad_bias.set(set, sums.x), p.grad_weight.set(set, sums.y);
  const float factor = (p.sets_are_channels ? weight : 1) * p.inverse_set_size * rstd;
  return {sums.x * factor, sums.y * factor * rstd};
}

}  // namespace lightop::channel_norm::gpu
