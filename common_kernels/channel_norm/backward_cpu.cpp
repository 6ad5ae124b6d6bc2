// Group norm and batch norm on the CPU, backward. channel_norm/problem.h has the formulas, and
// channel_norm/strips.h the way that the work is split. Both sweeps work z out again from x.
#include "channel_norm/strips.h"
#include "generated/channel_norm_backward_args.h"
#include "simd/activation.h"
#include "simd/dense.h"
#include "simd/math.h"

namespace lightop::LIGHTOP_ISA {
namespace {

class Backward {
 public:
  Backward(const ChannelNormBackwardArgs& args, Launch& launch)
      : args_(args),
        shape_(args),
        schedule_(shape_),
        x_(dense(args.x, launch)),
        residual_(dense(args.residual, launch)),
        grad_y_(dense(args.grad_y, launch)),
        grad_x_(dense(args.grad_x, launch)),
        grad_residual_(dense(args.grad_residual, launch)),
        dense_stats_(args.stats, launch),
        weight_(args.weight, shape_.channels, 1, launch),
        bias_(args.bias, shape_.channels, 0, launch),
        needs_sums_(!args.frozen || args.grad_weight || args.grad_bias),
        records_(launch.take<Sums>(needs_sums_ ? shape_.samples * schedule_.parts() * shape_.channels : 0)),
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
    ShortTileBuffer mean, gain, bias, u, celu_slope, z, residual, d;
  };
  struct Run {
    const float *u, *d;
  };

  Dense dense(const Tensor& tensor, Launch& launch) const {
    const View view = shape_.in_order(tensor);
    return {view.tensor(), launch};
  }

  Sums* records(int64_t sample, int64_t part) const {
    return records_ + (sample * schedule_.parts() + part) * shape_.channels;
  }
  int64_t set_of(const Piece& piece, int64_t channel) const {
    return piece.sample * shape_.groups + channel / shape_.group_channels;
  }
  const float* stats(const Piece& piece, int64_t channel) const {
    return dense_stats_.read(2 * set_of(piece, channel), 2, nullptr);
  }

  // Calls body(mean, gain, read_run), where read_run(offset, count) gives a Run.
  template <class Strip, class Body>
  void with_operands(const Piece& piece, const Strip& strip, Buffers& buffers, Body body) const {
    const auto mean = strip.spread(buffers.mean, [&](int64_t c) { return stats(piece, c)[0]; });
    const auto gain = strip.spread(buffers.gain, [&](int64_t c) { return stats(piece, c)[1] * weight_.at({})[c]; });
    const auto bias = strip.spread(buffers.bias, [&](int64_t c) { return bias_.at({})[c]; });
    body(mean, gain, [&](int64_t offset, int64_t count) -> Run {
      const float *u = read_u(offset, count, buffers), *grad_y = grad_y_.read(offset, count, buffers.d.values);
      if (args_.act == LIGHTOP_ACT_IDENTITY) return {u, grad_y};
      const float* residual = residual_ ? residual_.read(offset, count, buffers.residual.values) : nullptr;
      for_each_step(count, [=, target = buffers.z.values](auto s) {
        const Vec z = (s.load(u) - mean(s)) * gain(s) + bias(s);
        s.store(target, residual ? z + s.load(residual) : z);
      });
      multiply_by_slope(args_.act, args_.act_param, buffers.z.values, grad_y, buffers.d.values, count);
      return {u, buffers.d.values};
    });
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
      with_operands(piece, strip, buffers, [&](auto mean, auto, auto read_run) {
        auto terms = [&](int64_t offset, int64_t count) {
          return [=, run = read_run(offset, count)](auto s) {
            return TermPair{s.load(run.d), s.load(run.d) * (s.load(run.u) - mean(s))};
          };
        };
        strip.sum(piece.range, terms, [&](int64_t c, double plain, double times_deviation) {
          records(piece.sample, piece.part)[c] = {static_cast<float>(plain),
                                                  static_cast<float>(times_deviation * stats(piece, c)[1])};
        });
      });
    });
  }

  void merge(int64_t sample, int64_t group) const {
    SumPair totals;
    for (int64_t part = 0; part < schedule_.parts() && !args_.frozen; ++part) {
      for (int64_t c = group * shape_.group_channels; c < (group + 1) * shape_.group_channels; ++c) {
        const double weight = weight_.at({})[c];
        totals.first += weight * records(sample, part)[c].plain,
            totals.second += weight * records(sample, part)[c].times_n;
      }
    }
    means_[sample * shape_.groups + group] = {static_cast<float>(totals.first / shape_.set_size()),
                                              static_cast<float>(totals.second / shape_.set_size())};
  }

  void apply(const Piece& piece) const {
    if (!grad_x_ && !grad_residual_) return;
    for_each_strip(shape_, piece, [&](const auto& strip) {
      Buffers buffers;
      ShortTileBuffer shifts, tilts;
      auto rstd = [&](int64_t c) { return stats(piece, c)[1]; };
      const auto shift = strip.spread(shifts, [&](int64_t c) { return means_[set_of(piece, c)].plain * rstd(c); });
      const auto tilt =
          strip.spread(tilts, [&](int64_t c) { return means_[set_of(piece, c)].times_n * rstd(c) * rstd(c); });
      const float* slope = args_.celu ? buffers.celu_slope.values : nullptr;
      const bool frozen = args_.frozen;
      with_operands(piece, strip, buffers, [&](auto mean, auto gain, auto read_run) {
        strip.for_each_run(piece.range, [&](int64_t offset, int64_t count) {
          const Run run = read_run(offset, count);
          grad_residual_.write(offset, count, run.d);
          float* grad_x = grad_x_.destination(offset, buffers.z.values);
          for_each_step(count, [=](auto s) {
            Vec grad = s.load(run.d) * gain(s);
            if (!frozen) grad = grad - shift(s) - (s.load(run.u) - mean(s)) * tilt(s);
            s.store(grad_x, slope ? grad * s.load(slope) : grad);
          });
          grad_x_.write(offset, count, grad_x);
        });
      });
    });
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
  Dense x_, residual_, grad_y_, grad_x_, grad_residual_, dense_stats_;
  FloatParameter weight_, bias_;
  bool needs_sums_;
  Sums* records_;  // [samples, parts, channels]
  Sums* means_;    // [sets]
};

}  // namespace

void channel_norm_backward(const ChannelNormBackwardArgs& args, Launch& launch) {
  const Backward backward(args, launch);
  if (!launch.sizing()) backward.run(launch);
}

}  // namespace lightop::LIGHTOP_ISA
