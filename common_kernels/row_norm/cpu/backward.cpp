// Row norms on the CPU, backward. With n = (z - mean) * rstd and g = grad_y * weight,
//   grad_z = rstd * (g - mean(g) - n * mean(g * n)) + grad_sum,     without mean(g) for RMS norms.
// That is the residual's gradient, and x's once the dropout mask has been made again and applied.
//
// Threads take bands of rows. One sweep over a row gathers the two means and the band's share of the
// parameter gradients; a second, from cache, writes the input gradients.
#include "generated/row_norm_backward_args.h"
#include "row_norm/problem.h"
#include "runtime/dropout.h"
#include "simd/dropout.h"
#include "simd/row_bands.h"

namespace lightop::row_norm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

class Backward {
 public:
  Backward(const RowNormBackwardArgs& args, const Tensor& saved, Launch& launch)
      : args_(args),
        width_(saved.size(-1)),
        scaling_(args, width_),
        bands_(saved.rows(), width_),
        saved_(saved),
        stats_(args.stats),
        grad_y_(args.grad_y),
        grad_sum_(args.grad_sum),
        grad_x_(args.grad_x),
        grad_residual_(args.grad_residual),
        weight_(args.weight, width_, 1, launch, args.weight_offset),
        grad_input_bias_(args.grad_input_bias, bands_, launch),
        grad_weight_(args.grad_weight, bands_, launch),
        grad_bias_(args.grad_bias, bands_, launch),
        masks_(args, saved, launch.context(), /*whole_rows=*/true) {}

  void run(const Launch& launch) const {
    const auto sums = {&grad_input_bias_, &grad_weight_, &grad_bias_};
    launch.parallel_for(bands_.count(), [&](int64_t band) {
      Buffers buffers;
      for (const ColumnSum* sum : sums) sum->clear(band);
      for (int64_t row = bands_.begin(band); row < bands_.end(band); ++row) run_row(band, row, buffers);
    });
    for (const ColumnSum* sum : sums) sum->finish();
  }

 private:
  struct Buffers {
    TileBuffer z, grad_y, mask, result;
  };
  struct Operands {
    const float *z, *grad_y;
  };

  void run_row(int64_t band, int64_t row, Buffers& buffers) const {
    const float mean = *reinterpret_cast<const float*>(stats_.address(row, 0));
    const float rstd = *reinterpret_cast<const float*>(stats_.address(row, 1));

    Operands operands{};
    double total_g = 0, total_gn = 0;
    for_each_tile(row, width_, [&](const Tile& tile) {
      operands = gather(tile, buffers);
      const float *z = operands.z, *grad_y = operands.grad_y, *weight = weight_.at(tile);
      float *grad_weight = grad_weight_.partial(band, tile), *grad_bias = grad_bias_.partial(band, tile);
      const SumPair totals = sum_over_steps(tile.count, [=](auto s, Vec& sum_g, Vec& sum_gn) {
        const Vec n = s.without_padding((s.load(z) - mean) * rstd), dy = s.load(grad_y), g = dy * s.load(weight);
        sum_g += g;
        sum_gn += g * n;
        if (grad_weight) s.store(grad_weight, s.load(grad_weight) + dy * n);
        if (grad_bias) s.store(grad_bias, s.load(grad_bias) + dy);
      });
      total_g += totals.first;
      total_gn += totals.second;
    });

    for_each_tile(row, width_, [&](const Tile& tile) {
      if (width_ > kTileWidth) operands = gather(tile, buffers);
      const float mean_g = args_.centered ? total_g * scaling_.inverse_width : 0,
                  mean_gn = scaling_.projection(total_gn, rstd);
      const float *z = operands.z, *grad_y = operands.grad_y, *weight = weight_.at(tile);
      float* grad = destination(grad_x_, tile, buffers.result.values);
      for_each_step(tile.count, [=](auto s) {
        const Vec n = (s.load(z) - mean) * rstd;
        s.store(grad, (s.load(grad_y) * s.load(weight) - mean_g - n * mean_gn) * rstd);
      });
      scatter(band, tile, grad, buffers);
    });
  }

  // Also leaves the tile's dropout mask in its buffer.
  Operands gather(const Tile& tile, Buffers& buffers) const {
    float *z = buffers.z.values, *grad_y = buffers.grad_y.values, *mask = buffers.mask.values;
    if (!grad_y_) std::fill_n(grad_y, tile.count, 0.f);
    const Operands stored{read(saved_, tile, z), grad_y_ ? read(grad_y_, tile, grad_y) : grad_y};
    if (masks_.drops_samples) {
      const float path = masks_.row_multiplier(tile.row, masks_.dropout.seed());
      for_each_step(tile.count, [=](auto s) { s.store(grad_y, s.load(stored.grad_y) * path); });
      return {stored.z, grad_y};
    }
    if (!masks_.drops_elements) return stored;
    dropout_multipliers(masks_.dropout, masks_.global.first_element(tile.row) + tile.column, tile.count, mask);
    if (args_.sum) return stored;
    for_each_step(tile.count, [=](auto s) { s.store(z, s.load(stored.z) * s.load(mask)); });
    return {z, stored.grad_y};
  }

  // Takes the gradient of z back through the sum, the dropout and the input bias.
  void scatter(int64_t band, const Tile& tile, float* grad, Buffers& buffers) const {
    if (grad_sum_) add_to(grad, read(grad_sum_, tile, buffers.grad_y.values), tile.count);
    write(grad_residual_, tile, grad);
    if (masks_.drops_elements) {
      const float* mask = buffers.mask.values;
      for_each_step(tile.count, [=](auto s) { s.store(grad, s.load(grad) * s.load(mask)); });
    }
    if (float* grad_input_bias = grad_input_bias_.partial(band, tile)) add_to(grad_input_bias, grad, tile.count);
    write(grad_x_, tile, grad);
  }

  const RowNormBackwardArgs& args_;
  int64_t width_;
  Scaling scaling_;
  RowBands bands_;
  StridedRows saved_, stats_, grad_y_, grad_sum_, grad_x_, grad_residual_;
  FloatParameter weight_;
  ColumnSum grad_input_bias_, grad_weight_, grad_bias_;
  Masks masks_;
};

}  // namespace

void row_norm_backward(const RowNormBackwardArgs& args, Launch& launch) {
  const Backward backward(args, args.sum ? args.sum : args.x, launch);
  if (!launch.sizing()) backward.run(launch);
}

}  // namespace lightop::row_norm::LIGHTOP_ISA
