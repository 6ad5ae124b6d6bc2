// Group norm and batch norm on the CPU, backward. channel_norm/problem.h has the formulas, and
// channel_norm/cpu/strips.h the way that the work is split. It works z out again from x.
#include "channel_norm/cpu/affine.h"
#include "channel_norm/cpu/frozen_planes.h"
#include "generated/channel_norm_backward_args.h"
#include "simd/activation.h"
#include "simd/math.h"

namespace lightop::channel_norm::LIGHTOP_ISA {
namespace {

// Those of a standard normal, for an op that has none.
const float* statistics(const Tensor& saved, int64_t sets, Launch& launch) {
  if (saved) return Dense(saved, launch).read(0, 2 * sets, nullptr);
  float* stats = launch.take<float>(2 * sets);
  for (int64_t set = 0; set < sets && !launch.sizing(); ++set) stats[2 * set] = 0, stats[2 * set + 1] = 1;
  return stats;
}

class Backward {
 public:
  Backward(const ChannelNormBackwardArgs& args, Launch& launch)
      : args_(args),
        shape_(args, args.grad_y),
        schedule_(shape_),
        x_(dense_activation(shape_, SavedActivations(args).x, launch)),
        residual_(dense_activation(shape_, SavedActivations(args).residual, launch)),
        grad_y_(dense_activation(shape_, args.grad_y, launch)),
        grad_x_(dense_activation(shape_, args.grad_x, launch)),
        grad_residual_(dense_activation(shape_, args.grad_residual, launch)),
        stats_(statistics(args.stats, shape_.sets(), launch)),
        weight_(args.weight, shape_.channels, 1, launch),
        bias_(args.bias, shape_.channels, 0, launch),
        needs_sums_(!args.frozen || args.grad_weight || args.grad_bias),
        records_(launch.take<Sums>(needs_sums_ ? shape_.samples * schedule_.parts() * shape_.channels : 0)),
        keeps_d_(!args.frozen && args.act == Act::kRelu && grad_residual_ && grad_residual_.is_float32()),
        means_(launch.take<Sums>(shape_.sets())) {}

  void run(const Launch& launch) const {
    schedule_.run(
        launch, [&](const Piece& piece) { measure(piece); },
        [&](int64_t sample, int64_t group) { merge(sample, group); }, [&](const Piece& piece) { apply(piece); });
    write_parameter_gradient(args_.grad_bias, &Sums::plain);
    write_parameter_gradient(args_.grad_weight, &Sums::times_n);
  }

 private:
  // Of d and d * n over part of a line, or the means of g and g * n over a set.
  struct Sums {
    float plain, times_n;
  };
  struct Buffers {
    AffineBuffers affine;
    ShortTileBuffer u, celu_slope, residual, d, result;
  };
  struct Run {
    const float *u, *residual;
    const float* incoming;  // d, unless a ReLU is still to be applied
    bool rectifies;
    const float* y = nullptr;

    template <class Step, class Strip>
    LIGHTOP_INLINE Vec d(Step s, const Affine<Strip>& affine) const {
      if (!rectifies) return s.load(incoming);
      return s.load(incoming) * activated<Act::kRelu>(y ? s.load(y) : affine.z(s, u, residual)).slope;
    }
  };

  Sums* records(int64_t sample, int64_t part) const {
    return records_ + (sample * schedule_.parts() + part) * shape_.channels;
  }
  float rstd(Line line) const { return stats_[2 * line.set + 1]; }

  // A float32 grad_x holds a costly d from one sweep to the next.
  template <class Strip>
  Run read_run(const Strip& strip, const Affine<Strip>& affine, int64_t offset, int64_t count, bool second_sweep,
               Buffers& buffers) const {
    const float* u = read_u(offset, count, buffers);
    if (second_sweep && keeps_d_) return {u, nullptr, grad_residual_.read(offset, count, nullptr), false};
    float* d = args_.frozen ? buffers.d.values : grad_x_.destination(offset, buffers.d.values);
    if (needs_own_pass(args_.act) && second_sweep && grad_x_.is_float32()) return {u, nullptr, d, false};

    const float* residual = residual_.read(offset, count, buffers.residual.values);
    const float* grad_y = grad_y_.read(offset, count, buffers.d.values);
    if (args_.y) return {u, nullptr, grad_y, true, residual ? residual : u};
    if (!needs_own_pass(args_.act)) return {u, residual, grad_y, args_.act == Act::kRelu};
    float* z = buffers.result.values;
    strip.sweep(count, [=](auto s) { s.store(z, affine.z(s, u, residual)); });
    multiply_by_slope(args_.act, args_.act_param, z, grad_y, d, count);
    return {u, nullptr, d, false};
  }

  const float* read_u(int64_t offset, int64_t count, Buffers& buffers) const {
    float *u = buffers.u.values, *slope = buffers.celu_slope.values;
    const float *x = x_.read(offset, count, u), alpha = args_.alpha, inverse_alpha = 1 / alpha;
    if (!args_.celu) return x;
    for_each_step(count, [=](auto s) {
      const Activated<Vec> celu = Activations<Math>::celu(s.load(x), alpha, inverse_alpha);
      s.store(u, celu.value), s.store(slope, celu.slope);
    });
    return u;
  }

  void measure(const Piece& piece) const {
    if (!needs_sums_) return;
    for_each_strip(shape_, piece, [&](const auto& strip) {
      Buffers buffers;
      const Affine affine(strip, stats_, weight_.at({}), bias_.at({}), buffers.affine);
      auto terms = [&](int64_t offset, int64_t count) {
        float* kept = keeps_d_ ? grad_residual_.destination(offset, nullptr) : nullptr;
        const Run run = read_run(strip, affine, offset, count, false, buffers);
        if (args_.frozen)
          write_gradients(strip, affine, run, offset, count, buffers, [](auto, Vec grad) { return grad; });
        return [=](auto s) {
          const Vec d = run.d(s, affine);
          if (kept) s.store(kept, d);
          return TermPair{d, d * (s.load(run.u) - affine.mean(s))};
        };
      };
      strip.sum(piece.range, terms, [&](Line line, double plain, double times_deviation) {
        records(piece.sample, piece.part)[line.channel] = {static_cast<float>(plain),
                                                           static_cast<float>(times_deviation * rstd(line))};
      });
    });
  }

  void merge(int64_t sample, int64_t group) const {
    SumPair totals;
    for (int64_t part = 0; part < schedule_.parts() && !args_.frozen; ++part) {
      for (int64_t c = group * shape_.group_channels; c < (group + 1) * shape_.group_channels; ++c) {
        const double weight = weight_.at({})[c];
        totals.first += weight * records(sample, part)[c].plain;
        totals.second += weight * records(sample, part)[c].times_n;
      }
    }
    means_[sample * shape_.groups + group] = {static_cast<float>(totals.first / shape_.set_size()),
                                              static_cast<float>(totals.second / shape_.set_size())};
  }

  void apply(const Piece& piece) const {
    if (args_.frozen && needs_sums_) return;  // the gradients needed no means, so measuring wrote them
    if (!grad_x_ && !grad_residual_) return;
    for_each_strip(shape_, piece, [&](const auto& strip) {
      Buffers buffers;
      ShortTileBuffer shifts, tilts;
      const Affine affine(strip, stats_, weight_.at({}), bias_.at({}), buffers.affine);
      const auto shift = strip.spread(shifts, [&](Line line) { return means_[line.set].plain * rstd(line); });
      const auto tilt =
          strip.spread(tilts, [&](Line line) { return means_[line.set].times_n * rstd(line) * rstd(line); });
      const float* slope = args_.celu ? buffers.celu_slope.values : nullptr;
      const bool frozen = args_.frozen;
      strip.for_each_run(piece.range, [&](int64_t offset, int64_t count) {
        const Run run = read_run(strip, affine, offset, count, needs_sums_, buffers);
        write_gradients(strip, affine, run, offset, count, buffers, [=](auto s, Vec grad) {
          if (!frozen) grad = grad - shift(s) - (s.load(run.u) - affine.mean(s)) * tilt(s);
          return slope ? grad * s.load(slope) : grad;
        });
      });
    });
  }

  // x's gradient is finish(step, d * gain).
  template <class Strip, class Finish>
  LIGHTOP_INLINE void write_gradients(const Strip& strip, const Affine<Strip>& affine, const Run& run, int64_t offset,
                                      int64_t count, Buffers& buffers, Finish finish) const {
    float* grad_x = grad_x_.destination(offset, buffers.result.values);
    float* grad_residual = grad_residual_ && !keeps_d_ ? grad_residual_.destination(offset, buffers.d.values) : nullptr;
    strip.sweep(count, [=](auto s) {
      const Vec d = run.d(s, affine);
      s.store(grad_x, finish(s, d * affine.gain(s)));
      if (grad_residual) s.store(grad_residual, d);
    });
    grad_x_.write(offset, count, grad_x);
    if (grad_residual) grad_residual_.write(offset, count, grad_residual);
  }

  void write_parameter_gradient(const Tensor& output, float Sums::* field) const {
    const int64_t rows = shape_.is_empty() ? 0 : shape_.samples * schedule_.parts();
    for (int64_t first = 0; output && first < shape_.channels; first += kShortTileWidth) {
      const int64_t count = std::min(kShortTileWidth, shape_.channels - first);
      ColumnTotals totals(count);
      for (int64_t row = 0; row < rows; ++row) {
        float* sums = totals.next_row();
        for (int64_t i = 0; i < count; ++i) sums[i] += records_[row * shape_.channels + first + i].*field;
      }
      ShortTileBuffer result;
      for (int64_t i = 0; i < count; ++i) result.values[i] = totals[i];
      write(StridedRows(output), Tile{0, first, count}, result.values);
    }
  }

  const ChannelNormBackwardArgs& args_;
  ChannelShape shape_;
  Schedule schedule_;
  Dense x_, residual_, grad_y_, grad_x_, grad_residual_;
  const float* stats_;
  FloatParameter weight_, bias_;
  bool needs_sums_;
  Sums* records_;  // [samples, parts, channels]
  bool keeps_d_;   // in grad_residual, so that the second sweep reads neither grad_y nor the residual
  Sums* means_;    // [sets]
};

}  // namespace

void channel_norm_backward(const ChannelNormBackwardArgs& args, Launch& launch) {
  if (run_frozen_planes(args, launch)) return;
  const Backward backward(args, launch);
  if (!launch.sizing()) backward.run(launch);
}

}  // namespace lightop::channel_norm::LIGHTOP_ISA
