// What the CPU's CTC and RNN-T kernels share: the passes over a row of logits, and the weighting of the samples.
#pragma once

#include <cfloat>

#include "lattice/cpu/probability.h"
#include "lattice/problem.h"
#include "runtime/error.h"
#include "simd/largest.h"
#include "simd/math.h"
#include "simd/row_bands.h"

namespace lightop::lattice::LIGHTOP_ISA {

// A class's probability is exp(logit - maximum) / sum.
struct Softmax {
  float maximum;
  double sum, log_sum;  // NaN if the row holds NaN or +inf, or only -inf

  double log2_probability(double logit) const { return (logit - maximum - log_sum) * kLog2E; }
};

// Reads a row once, and shows each tile to pick(tile, logits).
template <class Pick>
Softmax measure_row(const StridedRows& logits, int64_t row, int64_t classes, Pick pick) {
  TileBuffer buffer;
  float maximum = -FLT_MAX;
  double sum = 0;
  for_each_tile(row, classes, [&](const Tile& tile) {
    const float *x = read(logits, tile, buffer.values), top = largest(x, tile.count, maximum);
    if (tile.column > 0) sum *= std::exp(static_cast<double>(maximum) - top);
    maximum = top;
    sum += sum_over_steps(tile.count, [=](auto s, Vec& total, Vec&) {
             total += s.without_padding(Math::exp_of_negative(s.load(x) - top));
           }).first;
    pick(tile, x);
  });
  if (sum == 0) sum = NAN;
  return {maximum, sum, std::log(sum)};
}

inline bool holds(const Tile& tile, int64_t column) {
  return column >= tile.column && column < tile.column + tile.count;
}

// What the saved stats of a row begin with. A weight of zero or NaN is the whole row's gradient.
struct RowStats {
  float maximum, weight;
};

// Writes weight * exp(logit - maximum) * scale, after adjust(tile, values) has had its say.
template <class Adjust>
void write_gradient_row(const StridedRows& logits, const StridedRows& gradient, int64_t row, int64_t classes,
                        RowStats stats, float scale, Adjust adjust) {
  TileBuffer buffer;
  for_each_tile(row, classes, [&](const Tile& tile) {
    float* values = destination(gradient, tile, buffer.values);
    if (stats.weight == 0) {
      std::fill_n(values, tile.count, 0.f);
    } else if (std::isnan(stats.weight)) {
      std::fill_n(values, tile.count, NAN);
    } else {
      const float *x = read(logits, tile, buffer.values), factor = stats.weight * scale, top = stats.maximum;
      for_each_step(tile.count, [=](auto s) { s.store(values, Math::exp_of_negative(s.load(x) - top) * factor); });
      adjust(tile, values);
    }
    write(gradient, tile, values);
  });
}

// Sums the losses in order. labels(sample) is what weight_in_loss takes.
template <class Args, class Labels>
void write_total(const Args& args, const Launch& launch, Labels labels) {
  const int64_t samples = args.losses.size(0), in_mean = samples_in_mean(launch.context(), 0, samples);
  const float* losses = args.losses.template data<float>();
  double total = args.mean && in_mean == 0 ? NAN : 0;
  for (int64_t n = 0; n < samples; ++n) total += double{losses[n]} * weight_in_loss(args.mean, in_mean, labels(n));
  *args.loss.template data<float>() = total;
}

// What multiplies each sample's gradient, or null when sizing. `axis` is the samples' in the logits.
template <class Args, class Labels>
const float* incoming_gradients(const Args& args, int axis, Launch& launch, Labels labels) {
  const int64_t samples = args.logits.size(axis), in_mean = samples_in_mean(launch.context(), axis, samples);
  float* scales = launch.take<float>(samples);
  if (launch.sizing()) return nullptr;
  float of_total = 0;
  if (args.grad_loss) of_total = *read(StridedRows(args.grad_loss), {0, 0, 1}, &of_total);
  const float* own = args.grad_losses ? read(StridedRows(args.grad_losses), {0, 0, samples}, scales) : nullptr;
  for (int64_t n = 0; n < samples; ++n) {
    scales[n] = (own ? own[n] : 0) + of_total * weight_in_loss(args.mean, in_mean, labels(n));
  }
  return scales;
}

}  // namespace lightop::lattice::LIGHTOP_ISA
