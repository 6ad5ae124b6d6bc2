// Group norm and batch norm on the CPU, forward. channel_norm/problem.h has the formulas, and
// channel_norm/strips.h the way that the work is split.
#include "channel_norm/strips.h"
#include "generated/channel_norm_args.h"
#include "runtime/moments.h"
#include "simd/activation.h"
#include "simd/dense.h"
#include "simd/math.h"

namespace lightop::LIGHTOP_ISA {
namespace {

// In planar order a group's channels follow one another, and are measured as one line.
ChannelShape measured_shape(ChannelShape shape) {
  if (shape.interleaved) return shape;
  shape.plane_size *= shape.group_channels, shape.line_size *= shape.group_channels;
  shape.channels = shape.groups, shape.group_channels = 1;
  return shape;
}

class Forward {
 public:
  Forward(const ChannelNormArgs& args, Launch& launch)
      : args_(args),
        shape_(args),
        measured_(measured_shape(shape_)),
        schedule_(shape_),
        x_(dense(args.x, launch)),
        residual_(dense(args.residual, launch)),
        y_(dense(args.y, launch)),
        weight_(args.weight, shape_.channels, 1, launch),
        bias_(args.bias, shape_.channels, 0, launch),
        running_mean_(args.running_mean),
        running_var_(args.running_var),
        update_(args, shape_),
        records_(
            launch.take<Moments<double>>(args.frozen ? 0 : shape_.samples * schedule_.parts() * measured_.channels)),
        stats_(args.stats ? args.stats.data<float>() : launch.take<float>(2 * shape_.sets())) {}

  void run(const Launch& launch) const {
    if (shape_.is_empty()) return void(std::fill_n(stats_, 2 * shape_.sets(), 0.f));
    schedule_.run(
        launch, [&](const Piece& piece) { measure(piece); },
        [&](int64_t sample, int64_t group) { merge(sample, group); }, [&](const Piece& piece) { apply(piece); });
  }

 private:
  // Each stretch of a line is this much longer than those before, whose mean is its pivot.
  static constexpr int64_t kGrowth = 16;

  Dense dense(const Tensor& tensor, Launch& launch) const {
    const View view = shape_.in_order(tensor);
    return {view.tensor(), launch};
  }

  Moments<double>* records(int64_t sample, int64_t part) const {
    return records_ + (sample * schedule_.parts() + part) * measured_.channels;
  }

  const float* read_u(int64_t offset, int64_t count, float* buffer) const {
    const float *x = x_.read(offset, count, buffer), alpha = args_.alpha, inverse_alpha = 1 / alpha;
    if (!args_.celu) return x;
    for_each_step(count,
                  [=](auto s) { s.store(buffer, Activations<Math>::celu(s.load(x), alpha, inverse_alpha).value); });
    return buffer;
  }

  void measure(Piece piece) const {
    if (args_.frozen) return;
    const int64_t merged = measured_.line_size / shape_.line_size;
    piece.range = {piece.range.begin * merged, piece.range.end * merged};
    Moments<double>* moments = records(piece.sample, piece.part);
    for_each_strip(measured_, piece, [&](const auto& strip) {
      ShortTileBuffer buffers[2];
      auto sum_about = [&](Range range, auto pivot_of, auto finish) {
        const auto pivot = strip.spread(buffers[0], pivot_of);
        auto terms = [&](int64_t offset, int64_t count) {
          return [=, u = read_u(offset, count, buffers[1].values)](auto s) {
            const Vec deviation = s.load(u) - pivot(s);
            return TermPair{deviation, deviation * deviation};
          };
        };
        strip.sum(range, terms, finish);
      };
      const int64_t begin = piece.range.begin, size = piece.range.size(), sample = std::min(strip.kPivotSample, size);
      sum_about(
          {begin, begin + sample}, [](int64_t) { return 0.f; },
          [&](int64_t c, double sum, double) { moments[c] = {static_cast<float>(sum / sample), 0, 0, 0}; });
      for (int64_t done = 0, end = sample * kGrowth; done < size; done = end, end *= kGrowth) {
        const Range range{begin + done, begin + std::min(end, size)};
        sum_about(
            range, [&](int64_t c) { return static_cast<float>(moments[c].pivot); },
            [&](int64_t c, double sum, double squares) {
              Moments<double>& line = moments[c];
              line.add({line.pivot, sum, squares, static_cast<double>(range.size())});
              line = line.about(static_cast<float>(line.mean(1 / line.count)));
            });
      }
    });
  }

  void merge(int64_t sample, int64_t group) const {
    auto running = [&](const StridedRows& tensor) {
      float value;
      return *read(tensor, Tile{0, group, 1}, &value);
    };
    float mean, variance;
    if (args_.frozen) {
      mean = running(running_mean_), variance = running(running_var_);
    } else {
      const int64_t first = group * measured_.group_channels;
      Moments<double> total{records(sample, 0)[first].pivot, 0, 0, 0};
      for (int64_t part = 0; part < schedule_.parts(); ++part) {
        for (int64_t i = 0; i < measured_.group_channels; ++i) total.add(records(sample, part)[first + i]);
      }
      mean = total.mean(1 / total.count), variance = total.variance(1 / total.count);
      auto replace = [&](const StridedRows& tensor, float value) { write(tensor, Tile{0, group, 1}, &value); };
      if (running_mean_) replace(running_mean_, update_.mean(running(running_mean_), mean));
      if (running_var_) replace(running_var_, update_.variance(running(running_var_), variance));
    }
    float* stats = stats_ + 2 * (sample * shape_.groups + group);
    stats[0] = mean, stats[1] = 1 / std::sqrt(variance + args_.eps);
  }

  void apply(const Piece& piece) const {
    auto stats = [&](int64_t c) { return stats_ + 2 * (piece.sample * shape_.groups + c / shape_.group_channels); };
    const float *weights = weight_.at({}), *biases = bias_.at({});
    for_each_strip(shape_, piece, [&](const auto& strip) {
      ShortTileBuffer buffers[5];
      const auto mean = strip.spread(buffers[0], [&](int64_t c) { return stats(c)[0]; });
      const auto gain = strip.spread(buffers[1], [&](int64_t c) { return stats(c)[1] * weights[c]; });
      const auto bias = strip.spread(buffers[2], [&](int64_t c) { return biases[c]; });
      strip.for_each_run(piece.range, [&](int64_t offset, int64_t count) {
        const float* u = read_u(offset, count, buffers[3].values);
        const float* residual = residual_ ? residual_.read(offset, count, buffers[4].values) : nullptr;
        float* y = y_.destination(offset, buffers[3].values);
        for_each_step(count, [=](auto s) {
          const Vec z = (s.load(u) - mean(s)) * gain(s) + bias(s);
          s.store(y, residual ? z + s.load(residual) : z);
        });
        if (args_.act != LIGHTOP_ACT_IDENTITY) activate(args_.act, args_.act_param, y, y, count);
        y_.write(offset, count, y);
      });
    });
  }

  const ChannelNormArgs& args_;
  ChannelShape shape_, measured_;
  Schedule schedule_;
  Dense x_, residual_, y_;
  FloatParameter weight_, bias_;
  StridedRows running_mean_, running_var_;
  RunningUpdate update_;
  Moments<double>* records_;  // [samples, parts, measured channels]
  float* stats_;
};

}  // namespace

void channel_norm(const ChannelNormArgs& args, Launch& launch) {
  const Forward forward(args, launch);
  if (!launch.sizing()) forward.run(launch);
}

}  // namespace lightop::LIGHTOP_ISA
