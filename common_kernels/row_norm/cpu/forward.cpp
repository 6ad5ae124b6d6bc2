// Row norms on the CPU, forward:  z = dropout(x + input_bias) + residual,
//                                 y = droppath((z - mean) * rstd * weight + bias).
//
// Threads take bands of rows. A row is built, measured and normalised while it sits in cache, so memory
// is read once and written once. A row wider than a tile is built a second time instead of being stored.
#include "row_norm/cpu/forward.h"

#include <functional>

#include "row_norm/problem.h"
#include "runtime/dropout.h"
#include "runtime/moments.h"
#include "simd/dropout.h"

namespace lightop::row_norm::LIGHTOP_ISA {

namespace {

// Enough values that no outlier among them can pull the pivot far from the mean.
constexpr int64_t kPivotSample = 256;

Moments<double> measure(const float* values, int64_t count, bool centered) {
  float pivot = 0;
  if (centered) {
    const int64_t sample = std::min(count, kPivotSample);
    Vec total{};
    for_each_step(sample, [&](auto s) { total += s.load(values); });
    pivot = sum_of_lanes(total) * (1.f / sample);
  }
  const auto [total, total_squares] = sum_over_steps(count, [=](auto s, Vec& sum, Vec& squares) {
    const Vec deviation = s.without_padding(s.load(values) - pivot);
    sum += deviation;
    squares += deviation * deviation;
  });
  return {pivot, centered ? total : 0, total_squares, static_cast<double>(count)};
}

class Forward {
 public:
  Forward(const RowNormArgs& args, Launch& launch)
      : args_(args),
        width_(args.x.size(-1)),
        inverse_width_(args.unit_length ? 1 : 1.0 / std::max<int64_t>(width_, 1)),
        scaling_(args, width_),
        x_(args.x),
        residual_(args.residual),
        sum_(args.sum),
        input_bias_(args.input_bias, args.input_bias ? width_ : 0, 0, launch),
        weight_(args.weight, width_, 1, launch, args.weight_offset),
        bias_(args.bias, width_, 0, launch),
        masks_(args, args.x, launch.context(), /*whole_rows=*/true) {}

  void run(int64_t first_row, int64_t end_row, const StridedRows& y) const {
    measure_then_write(
        first_row, end_row, width_, [this](auto... given) { return measure_row(given...); },
        [&](auto... given) { write_row(y, given...); });
  }

 private:
  struct Measured {
    const float* last_tile;
    float mean, rstd;
    float mean_rounding;  // what rounding the mean to float32 added to it
  };

  Measured measure_row(int64_t row, float* buffer, float* scratch) const {
    const float* z = nullptr;
    Moments<double> moments{};
    for_each_tile(row, width_, [&](const Tile& tile) {
      z = build(tile, buffer, scratch);
      write(sum_, tile, z);
      const Moments<double> part = measure(z, tile.count, args_.centered);
      if (tile.column == 0) {
        moments = part;
      } else {
        moments.add(part);
      }
    });
    const double exact_mean = moments.mean(inverse_width_);
    const float mean = exact_mean, variance = moments.variance(inverse_width_);
    return {z, mean, 1 / std::sqrt(scaling_.clamped(variance + args_.eps)), static_cast<float>(mean - exact_mean)};
  }

  void write_row(const StridedRows& ys, int64_t row, const Measured& measured, float* buffer, float* scratch) const {
    const float mean = measured.mean, rstd = measured.rstd, correction = measured.mean_rounding * rstd;
    if (float* stats = args_.stats.data<float>()) stats[2 * row] = mean, stats[2 * row + 1] = rstd;
    for_each_tile(row, width_, [&](const Tile& tile) {
      const float* z = width_ > kTileWidth ? build(tile, buffer, scratch) : measured.last_tile;
      const float *weight = weight_.at(tile), *bias = bias_.at(tile);
      const float path = masks_.drops_samples ? masks_.row_multiplier(row, masks_.dropout.seed()) : 1;
      float* y = destination(ys, tile, scratch);
      for_each_step(tile.count, [=](auto s) {
        const Vec normalised = (s.load(z) - mean) * rstd + correction;
        s.store(y, (normalised * s.load(weight) + s.load(bias)) * path);
      });
      write(ys, tile, y);
    });
  }

  // The tile of z, rounded as the sum is stored, since that is what backward will see.
  const float* build(const Tile& tile, float* z, float* scratch) const {
    const float* values = read(x_, tile, z);
    auto combine = [&](const float* operand, auto operation) {
      for_each_step(tile.count, [=](auto s) { s.store(z, operation(s.load(values), s.load(operand))); });
      values = z;
    };
    if (args_.input_bias) combine(input_bias_.at(tile), std::plus<>());
    if (masks_.drops_elements) {
      const uint64_t first = masks_.global.first_element(tile.row) + tile.column;
      dropout_multipliers(masks_.dropout, first, tile.count, scratch);
      combine(scratch, std::multiplies<>());
    }
    if (residual_) {
      combine(read(residual_, tile, scratch), std::plus<>());
      round_to(residual_.dtype, z, tile.count);
    }
    return values;
  }

  const RowNormArgs& args_;
  int64_t width_;
  double inverse_width_;
  Scaling scaling_;
  StridedRows x_, residual_, sum_;
  FloatParameter input_bias_, weight_, bias_;
  Masks masks_;
};

class ForwardWriter : public RowWriter {
 public:
  ForwardWriter(const RowNormArgs& args, Launch& launch) : forward_(args, launch) {}
  void write(int64_t row, const StridedRows& y) const override { forward_.run(row, row + 1, y); }

 private:
  Forward forward_;
};

}  // namespace

std::unique_ptr<RowWriter> row_writer(const RowNormArgs& args, Launch& launch) {
  return std::make_unique<ForwardWriter>(args, launch);
}

void row_norm(const RowNormArgs& args, Launch& launch) {
  const Forward forward(args, launch);
  if (launch.sizing()) return;
  const RowBands bands(args.x.rows(), args.x.size(-1));
  const StridedRows y(args.y);
  launch.parallel_for(bands.count(), [&](int64_t band) { forward.run(bands.begin(band), bands.end(band), y); });
}

}  // namespace lightop::row_norm::LIGHTOP_ISA
