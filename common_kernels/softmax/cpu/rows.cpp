// Softmax over the last axis on the CPU. softmax/problem.h has the formulas.
//
// Threads take bands of rows. A row that fits a tile is read once and has one exponential for each key; a
// wider one is built twice. Backward takes the rows that share a row of the bias together, and sums that
// row's gradient as it goes.
#include "simd/dropout.h"
#include "simd/largest.h"
#include "simd/math.h"
#include "simd/row_bands.h"
#include "softmax/cpu/kernels.h"

namespace lightop::softmax::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

// Builds logits and dropout masks, to the same bits in both directions.
class Scores {
 public:
  template <class Args>
  Scores(const Args& args, const Tensor& x, const Tensor& whole, const lightop_context& context)
      : x_(x),
        bias_(broadcast_rows(args.bias, whole)),
        masked_out_(broadcast_rows(args.masked_out, whole)),
        scale_(args.scale),
        dropout_(args.p, true, args.seed, args.fixed_seed),
        global_(whole, context),
        causality_(args.causal, whole, context) {}

  [[gnu::noinline]] const float* logits(const Tile& tile, float* z, float* scratch) const {
    const float* x = read(x_, tile, z);
    if (scale_ == 1 && !bias_ && !masked_out_ && !causality_.active) return x;
    const float *bias = bias_ ? read(bias_, tile, scratch) : nullptr, scale = scale_;
    for_each_step(tile.count,
                  [=](auto s) { s.whole().store(z, bias ? s.load(x) * scale + s.load(bias) : s.load(x) * scale); });
    if (masked_out_) hide(tile, z);
    if (causality_.active) {
      const int64_t visible = causality_.keys_of_first + tile.row % causality_.queries - tile.column;
      std::fill(z + std::clamp<int64_t>(visible, 0, tile.count), z + tile.count, -INFINITY);
    }
    return z;
  }

  // Null if nothing is dropped.
  const float* multipliers(const Tile& tile, float* buffer) const {
    if (!dropout_.active) return nullptr;
    dropout_multipliers(dropout_, global_.first_element(tile.row) + tile.column, tile.count, buffer);
    return buffer;
  }

 private:
  void hide(const Tile& tile, float* __restrict z) const {
    const int64_t stride = masked_out_.column_stride;
    const char* flags = masked_out_.data + masked_out_.row_offset(tile.row) + tile.column * stride;
    // Written to store always and to know a stride of 1, so that it vectorises.
    auto select = [&](auto step) {
      auto* words = reinterpret_cast<AliasedWord*>(z);
      for (int64_t i = 0; i < tile.count; ++i) {
        const uint32_t hidden = -uint32_t{flags[i * step] != 0};
        words[i] = (words[i] & ~hidden) | (kMinusInfinity & hidden);
      }
    };
    stride == 1 ? select(std::integral_constant<int, 1>{}) : select(stride);
  }

  using AliasedWord [[gnu::may_alias]] = uint32_t;
  static constexpr uint32_t kMinusInfinity = 0xFF800000;

  StridedRows x_, bias_, masked_out_;
  float scale_;
  Dropout dropout_;
  GlobalRows global_;
  Causality causality_;
};

class Forward {
 public:
  Forward(const SoftmaxArgs& args, const Tensor& x, const Tensor& y, const lightop_context& context)
      : args_(args), width_(x.width()), scores_(args, x, args.x, context), y_(y) {}

  void run(int64_t first_row, int64_t end_row) const {
    measure_then_write(
        first_row, end_row, width_, [this](auto... given) { return measure_row(given...); },
        [this](auto... given) { write_row(given...); });
  }

 private:
  struct Measured {
    float maximum = kLowestMaximum;
    double sum = 0;
  };

  // Leaves logit - maximum in `shifted`, or unless the result is a logarithm, its exponential. Returns the sum.
  double exponentiate(const float* logits, float maximum, int64_t count, float* shifted) const {
    const bool logarithm = args_.logarithm;
    return sum_over_steps(count,
                          [=](auto s, Vec& sum, Vec&) {
                            const Vec difference = s.load(logits) - maximum,
                                      exponential = Math::exp_of_negative(difference);
                            sum += s.without_padding(exponential);
                            s.whole().store(shifted, logarithm ? difference : exponential);
                          })
        .first;
  }

  Measured measure_row(int64_t row, float* z, float* scratch) const {
    Measured measured;
    for_each_tile(row, width_, [&](const Tile& tile) {
      const float* logits = scores_.logits(tile, z, scratch);
      const float maximum = largest(logits, tile.count, measured.maximum);
      if (tile.column > 0) measured.sum *= std::exp(static_cast<double>(measured.maximum) - maximum);
      measured = {maximum, measured.sum + exponentiate(logits, maximum, tile.count, z)};
    });
    return measured;
  }

  void write_row(int64_t row, const Measured& measured, float* z, float* scratch) const {
    const float sum = measured.sum, inverse = sum == 0 && args_.attention ? 0 : 1 / sum;
    if (float* stats = args_.stats.data<float>()) stats[2 * row] = measured.maximum, stats[2 * row + 1] = inverse;
    for_each_tile(row, width_, [&](const Tile& tile) {
      if (width_ > kTileWidth) exponentiate(scores_.logits(tile, z, scratch), measured.maximum, tile.count, z);
      float* y = destination(y_, tile, z);
      if (args_.logarithm) {
        const float log_sum = std::log(sum);
        for_each_step(tile.count, [=](auto s) { s.store(y, s.load(z) - log_sum); });
      } else {
        const float* mask = scores_.multipliers(tile, scratch);
        for_each_step(tile.count,
                      [=](auto s) { s.store(y, mask ? s.load(z) * inverse * s.load(mask) : s.load(z) * inverse); });
      }
      write(y_, tile, y);
    });
  }

  const SoftmaxArgs& args_;
  int64_t width_;
  Scores scores_;
  StridedRows y_;
};

class Backward {
 public:
  Backward(const SoftmaxBackwardArgs& args, const Tensor& y, const Tensor& grad_y, const Tensor& grad_x,
           const lightop_context& context)
      : args_(args),
        width_(grad_y.width()),
        scores_(args, args.x, args.grad_y, context),
        y_(y),
        stats_(args.stats),
        grad_y_(grad_y),
        grad_x_(grad_x) {}

  // Adds the logits' gradient into `totals`, unless that is null.
  void run_row(int64_t row, float* totals) const {
    Buffers buffers;
    Operands operands{};
    const bool logarithm = args_.logarithm;
    double total = 0;
    for_each_tile(row, width_, [&](const Tile& tile) {
      operands = gather(tile, buffers);
      const float *p = operands.p, *g = operands.g;
      total += sum_over_steps(tile.count, [=](auto s, Vec& sum, Vec&) {
                 sum += logarithm ? s.load(g) : s.load(p) * s.load(g);
               }).first;
    });
    for_each_tile(row, width_, [&](const Tile& tile) {
      if (width_ > kTileWidth) operands = gather(tile, buffers);
      const float *p = operands.p, *g = operands.g, sum = total, scale = args_.scale;
      float *grad_x = destination(grad_x_, tile, buffers.scratch.values),
            *own_totals = totals ? totals + tile.column : nullptr;
      for_each_step(tile.count, [=](auto s) {
        const Vec grad = logarithm ? s.load(g) - Math::exp_of_negative(s.load(p)) * sum : s.load(p) * (s.load(g) - sum);
        if (own_totals) s.store(own_totals, s.load(own_totals) + grad);
        s.store(grad_x, grad * scale);
      });
      write(grad_x_, tile, grad_x);
    });
  }

 private:
  struct Buffers {
    TileBuffer p, g, scratch;
  };
  struct Operands {
    const float *p, *g;  // for log_softmax, the logarithm of p
  };

  Operands gather(const Tile& tile, Buffers& buffers) const {
    float *p = buffers.p.values, *g = buffers.g.values;
    const float* grad_y = read(grad_y_, tile, g);
    if (y_) return {read(y_, tile, p), grad_y};

    const float maximum = *reinterpret_cast<const float*>(stats_.address(tile.row, 0));
    const float inverse = *reinterpret_cast<const float*>(stats_.address(tile.row, 1));
    const float* logits = scores_.logits(tile, p, buffers.scratch.values);
    const float* mask = scores_.multipliers(tile, buffers.scratch.values);
    for_each_step(tile.count, [=](auto s) {
      s.whole().store(p, Math::exp_of_negative(s.load(logits) - maximum) * inverse);
      s.whole().store(g, mask ? s.load(grad_y) * s.load(mask) : s.load(grad_y));
    });
    return {p, g};
  }

  const SoftmaxBackwardArgs& args_;
  int64_t width_;
  Scores scores_;
  StridedRows y_, stats_, grad_y_, grad_x_;
};

}  // namespace

void softmax(const SoftmaxArgs& args, Launch& launch) {
  const SoftmaxShape shape(args.x, args.dim);
  if (suits_columns(args, shape)) return softmax_columns(args, shape, launch);
  if (!args.attention && suits_short_rows(shape, args.x)) return softmax_short_rows(args, shape, launch);
  const View x = shape.as_rows(args.x), y = shape.as_rows(args.y);
  const Forward forward(args, x.tensor(), y.tensor(), launch.context());
  if (launch.sizing()) return;
  const RowBands bands(shape.batches, shape.keys, false);
  launch.parallel_for(bands.count(), [&](int64_t band) { forward.run(bands.begin(band), bands.end(band)); });
}

void softmax_backward(const SoftmaxBackwardArgs& args, Launch& launch) {
  const SoftmaxShape shape(args.grad_y, args.dim);
  if (suits_columns(args, shape)) return softmax_columns(args, shape, launch);
  if (args.grad_x && !args.grad_bias && suits_short_rows(shape, args.y) && suits_short_rows(shape, args.grad_y))
    return softmax_short_rows(args, shape, launch);
  const View y = shape.as_rows(args.y), grad_y = shape.as_rows(args.grad_y), grad_x = shape.as_rows(args.grad_x);
  const Backward backward(args, y.tensor(), grad_y.tensor(), grad_x.tensor(), launch.context());
  const int64_t width = shape.keys;
  if (!args.grad_bias || has_zero_gradient(args.grad_bias, args.grad_y)) {
    if (launch.sizing()) return;
    if (args.grad_bias)
      std::fill_n(args.grad_bias.data(), args.grad_bias.elements() * float_bytes(args.grad_bias.dtype()), 0);
    if (width == 0) return;
    for_each_in_parallel(shape.batches, width, launch, [&](int64_t row) { backward.run_row(row, nullptr); });
    return;
  }

  // Where the bias has few rows, each one's repeats are shared out too.
  const BiasRows bias_rows(args.grad_bias, args.grad_y);
  const RowBands parts(bias_rows.repeats, bias_rows.count < RowBands::kMaxBands ? width : 0);
  float* partials = launch.take<float>(bias_rows.count * parts.count() * width);
  if (launch.sizing()) return;
  for_each_in_parallel(bias_rows.count * parts.count(), parts.end(0) * width, launch, [&](int64_t task) {
    const int64_t bias_row = task / parts.count(), part = task % parts.count();
    float* totals = partials + task * width;
    std::fill_n(totals, width, 0.f);
    for (int64_t i = parts.begin(part); i < parts.end(part); ++i) backward.run_row(bias_rows.row(bias_row, i), totals);
  });
  const StridedRows grad_bias(args.grad_bias);
  for_each_in_parallel(bias_rows.count, parts.count() * width, launch, [&](int64_t bias_row) {
    float* totals = partials + bias_row * parts.count() * width;
    for (int64_t part = 1; part < parts.count(); ++part) add_to(totals, totals + part * width, width);
    write(grad_bias, Tile{bias_row, 0, width}, totals);
  });
}

}  // namespace lightop::softmax::LIGHTOP_ISA
