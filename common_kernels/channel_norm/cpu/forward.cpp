// Group norm and batch norm on the CPU, forward. channel_norm/problem.h has the formulas, and
// channel_norm/cpu/strips.h the way that the work is split.
#include "channel_norm/cpu/affine.h"
#include "channel_norm/cpu/frozen_planes.h"
#include "generated/channel_norm_args.h"
#include "runtime/moments.h"
#include "simd/activation.h"
#include "simd/math.h"

namespace lightop::channel_norm::LIGHTOP_ISA {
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
        shape_(args, args.x),
        measured_(measured_shape(shape_)),
        schedule_(shape_),
        x_(dense_activation(shape_, args.x, launch)),
        residual_(dense_activation(shape_, args.residual, launch)),
        y_(dense_activation(shape_, args.y, launch)),
        weight_(args.weight, shape_.channels, 1, launch),
        bias_(args.bias, shape_.channels, 0, launch),
        running_mean_(args.running_mean),
        running_var_(args.running_var),
        update_(args, shape_),
        records_(launch.take<Moments<double>>(
            args.frozen || shape_.is_empty() ? 0 : shape_.samples * schedule_.parts() * measured_.channels)),
        stats_(args.stats ? args.stats.data<float>() : launch.take<float>(shape_.is_empty() ? 0 : 2 * shape_.sets())) {}

  void run(const Launch& launch) const {
    if (shape_.is_empty()) return void(std::fill_n(stats_, args_.stats ? args_.stats.elements() : 0, 0.f));
    schedule_.run(
        launch, [&](const Piece& piece) { measure(piece); },
        [&](int64_t sample, int64_t group) { merge(sample, group); }, [&](const Piece& piece) { apply(piece); });
  }

 private:
  // Each stretch of a line is this much longer than those before, whose mean is its pivot.
  static constexpr int64_t kGrowth = 16;

  Moments<double>* records(int64_t sample, int64_t part) const {
    return records_ + (sample * schedule_.parts() + part) * measured_.channels;
  }

  // A float32 y holds celu(x) from one sweep to the next.
  const float* read_u(int64_t offset, int64_t count, float* buffer) const {
    const float *x = x_.read(offset, count, buffer), alpha = args_.alpha, inverse_alpha = 1 / alpha;
    if (!args_.celu) return x;
    float* u = y_.destination(offset, buffer);
    for_each_step(count, [=](auto s) { s.store(u, Activations<Math>::celu(s.load(x), alpha, inverse_alpha).value); });
    return u;
  }

  void measure(Piece piece) const {
    if (args_.frozen) return;
    const int64_t merged = measured_.line_size / shape_.line_size;
    piece.range = {piece.range.begin * merged, piece.range.end * merged};
    Moments<double>* moments = records(piece.sample, piece.part);
    for_each_strip<false>(measured_, piece, [&](const auto& strip) {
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
          {begin, begin + sample}, [](Line) { return 0.f; },
          [&](Line line, double sum, double) { moments[line.channel] = {static_cast<float>(sum / sample), 0, 0, 0}; });
      for (int64_t done = 0, end = sample * kGrowth; done < size; done = end, end *= kGrowth) {
        const Range range{begin + done, begin + std::min(end, size)};
        sum_about(
            range, [&](Line line) { return static_cast<float>(moments[line.channel].pivot); },
            [&](Line line, double sum, double squares) {
              Moments<double>& own = moments[line.channel];
              own.add({own.pivot, sum, squares, static_cast<double>(range.size())});
              own = own.about(static_cast<float>(own.mean(1 / own.count)));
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
      mean = running_mean_ ? running(running_mean_) : 0, variance = running_var_ ? running(running_var_) : 0;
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
    stats[0] = mean, stats[1] = args_.frozen && !running_var_ ? 1 : 1 / std::sqrt(variance + args_.eps);
  }

  void apply(const Piece& piece) const {
    const bool has_u = args_.celu && y_.is_float32(), rectifies = args_.act == Act::kRelu;
    for_each_strip(shape_, piece, [&](const auto& strip) {
      AffineBuffers affine_buffers;
      ShortTileBuffer buffers[2];
      const Affine affine(strip, stats_, weight_.at({}), bias_.at({}), affine_buffers);
      strip.for_each_run(piece.range, [&](int64_t offset, int64_t count) {
        float* y = y_.destination(offset, buffers[0].values);
        const float *u = has_u ? y : read_u(offset, count, buffers[0].values),
                    *residual = residual_.read(offset, count, buffers[1].values);
        strip.sweep(count, [=](auto s) {
          const Vec z = affine.z(s, u, residual);
          s.store(y, rectifies ? activated<Act::kRelu>(z).value : z);
        });
        if (needs_own_pass(args_.act)) activate(args_.act, args_.act_param, y, y, count);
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
  if (run_frozen_planes(args, launch)) return;
  const Forward forward(args, launch);
  if (!launch.sizing()) forward.run(launch);
}

}  // namespace lightop::channel_norm::LIGHTOP_ISA
