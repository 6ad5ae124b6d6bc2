// The channel norms' arithmetic on the GPU, for a chunk and for a set. channel_norm/problem.h has the formulas.
#pragma once

#include "channel_norm/problem.cuh"
#include "gpu/chunk_build.cuh"
#include "gpu/math.cuh"

namespace lightop::gpu {

// z = (u - mean) * gain + bias, for each element of a chunk.
template <int kSize>
struct Affine {
  Chunk<kSize> mean, gain, bias;
};

// Where a chunk lies in every activation.
struct Spot {
  int64_t row, column;
};

// Kernels for the usual activations carry no code for the others, and keep more loads in flight.
template <class ChunkBuild, bool kUnusual>
struct Elements {
  using Build = ChunkBuild;
  static constexpr int kSize = Build::kSize;
  static constexpr bool kIsUnusual = kUnusual;
  using Values = Chunk<kSize>;
  using Raw = RawChunk<kSize>;
  using Choices =
      std::conditional_t<kUnusual, EveryActivation,
                         std::integer_sequence<int, LIGHTOP_ACT_RELU, LIGHTOP_ACT_SILU, LIGHTOP_ACT_IDENTITY>>;

  struct Inputs {
    Raw x, residual;
  };
  struct BackwardInputs : Inputs {
    Raw grad_y;
  };
  struct Terms {
    Values deviation, d, celu_slope;  // the first is u - mean
  };

  LIGHTOP_DEVICE static Raw load_x(const ChannelNorm& p, Spot spot) { return Build::load(p.x, spot.row, spot.column); }
  LIGHTOP_DEVICE static Inputs load(const ChannelNorm& p, Spot spot) {
    Inputs inputs{load_x(p, spot)};
    if (p.residual) inputs.residual = Build::load(p.residual, spot.row, spot.column);
    return inputs;
  }
  LIGHTOP_DEVICE static BackwardInputs load_with_gradient(const ChannelNormBackward& p, Spot spot) {
    return {load(p, spot), Build::load(p.grad_y, spot.row, spot.column)};
  }

  LIGHTOP_DEVICE static Activated<Values> u(const ChannelNorm& p, const Raw& raw) {
    const Values x = Build::unpack(p.x, raw);
    if (!kUnusual || !p.celu) return {x, filled<kSize>(1)};
    const float inverse_alpha = Math::reciprocal(p.alpha);
    return for_each_element(x, [&](float value) { return Activations<Math>::celu(value, p.alpha, inverse_alpha); });
  }

  LIGHTOP_DEVICE static void write_y(const ChannelNormForward& p, Spot spot, const Inputs& inputs,
                                     const Affine<kSize>& affine) {
    const Values deviation = minus_mean(u(p, inputs.x).value, affine);
    Build::store(p.y, spot.row, spot.column, activation(p, deviation, inputs, affine).value);
  }

  LIGHTOP_DEVICE static Terms terms(const ChannelNormBackward& p, const BackwardInputs& inputs,
                                    const Affine<kSize>& affine) {
    const Activated<Values> before = u(p, inputs.x);
    Terms terms{minus_mean(before.value, affine), Build::unpack(p.grad_y, inputs.grad_y), before.slope};
    multiply(terms.d, activation(p, terms.deviation, inputs, affine).slope);
    return terms;
  }

  // `shift` and `tilt` are those of finish_set.
  LIGHTOP_DEVICE static void write_gradients(const ChannelNormBackward& p, Spot spot, const BackwardInputs& inputs,
                                             const Affine<kSize>& affine, const Values& shift, const Values& tilt) {
    const Terms own = terms(p, inputs, affine);
    Build::store(p.grad_residual, spot.row, spot.column, own.d);
    Values grad = own.d;
    multiply(grad, affine.gain);
    if (!p.frozen) unrolled<kSize>([&](int i) { grad[i] = grad[i] - shift[i] - own.deviation[i] * tilt[i]; });
    if (kUnusual) multiply(grad, own.celu_slope);
    Build::store(p.grad_x, spot.row, spot.column, grad);
  }

 private:
  LIGHTOP_DEVICE static Values minus_mean(Values u, const Affine<kSize>& affine) {
    unrolled<kSize>([&](int i) { u[i] -= affine.mean[i]; });
    return u;
  }

  // Backward must find z on the same side of a kink as forward did, hence the explicit fmaf.
  LIGHTOP_DEVICE static Activated<Values> activation(const ChannelNorm& p, const Values& deviation,
                                                     const Inputs& inputs, const Affine<kSize>& affine) {
    Values z;
    unrolled<kSize>([&](int i) { z[i] = fmaf(deviation[i], affine.gain[i], affine.bias[i]); });
    if (p.residual) add(z, Build::unpack(p.residual, inputs.residual));
    return activated(Choices{}, p.act, z, p.act_param);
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

inline int widest_chunk(int64_t run, const ChannelNormForward& p) { return widest_chunk(run, {p.x, p.residual, p.y}); }
inline int widest_chunk(int64_t run, const ChannelNormBackward& p) {
  return widest_chunk(run, {p.x, p.residual, p.grad_y, p.grad_x, p.grad_residual});
}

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
  return {p.stats[2 * set], p.stats[2 * set + 1]};
}

// A set's mean and rstd. One thread must be the `recorder`, and saves them. Frozen statistics need no `moments`.
LIGHTOP_DEVICE float2 finish_set(const ChannelNormForward& p, int64_t set, const Moments<float>& moments,
                                 bool recorder) {
  const float mean = p.frozen ? p.running_mean.at(set) : moments.mean(p.inverse_set_size);
  const float variance = p.frozen ? p.running_var.at(set) : moments.variance(p.inverse_set_size);
  const float rstd = rsqrtf(variance + p.eps);
  if (recorder) p.stats[2 * set] = mean, p.stats[2 * set + 1] = rstd;
  if (recorder && !p.frozen) {
    p.running_mean.set(set, p.update.mean(p.running_mean.at(set), mean));
    p.running_var.set(set, p.update.variance(p.running_var.at(set), variance));
  }
  return {mean, rstd};
}

// Over some of a set: the sums of d and d * n, and of g and g * n.
struct alignas(16) SetSums {
  float d, dn, g, gn;

  LIGHTOP_DEVICE void add(float more_d, float more_dn, float weight) {
    d += more_d, dn += more_dn, g += more_d * weight, gn += more_dn * weight;
  }
};

// The shift and the tilt in  grad_u = d * gain - shift - (u - mean) * tilt.
LIGHTOP_DEVICE float2 finish_set(const ChannelNormBackward& p, int64_t set, const SetSums& sums, bool recorder) {
  if (recorder && p.sets_are_channels()) p.grad_bias.set(set, sums.d), p.grad_weight.set(set, sums.dn);
  const float rstd = saved_statistics(p, set).y;
  return {sums.g * p.inverse_set_size * rstd, sums.gn * p.inverse_set_size * rstd * rstd};
}

}  // namespace lightop::gpu
