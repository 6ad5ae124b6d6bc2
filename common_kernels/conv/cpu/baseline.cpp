// Convolution as its formula reads, for any dtypes, strides, layout and groups. Threads take bands of output pixels.
// It is plain and not fast: it runs the calls that no other tactic can, and tuning judges the others by it.
#include "conv/cpu/elements.h"
#include "conv/cpu/tactics.h"
#include "simd/activation.h"
#include "simd/row_bands.h"

namespace lightop::conv::LIGHTOP_ISA {
namespace {

struct Pixel {
  int64_t sample, row, column;
};

double window_sum(const ConvShape& shape, const Image& x, const Filter& filter, const Pixel& pixel, int64_t channel) {
  const int64_t depth = shape.group_in_channels(), first_channel = channel / shape.group_out_channels() * depth;
  double sum = 0;
  for (int64_t ky = 0; depth > 0 && ky < shape.kernel_h; ++ky) {
    for (int64_t kx = 0; kx < shape.kernel_w; ++kx) {
      const int64_t row = pixel.row * shape.stride_h - shape.pad_top + ky * shape.dilation_h;
      const int64_t column = pixel.column * shape.stride_w - shape.pad_left + kx * shape.dilation_w;
      const bool inside = row >= 0 && row < shape.height && column >= 0 && column < shape.width;
      const int64_t source = inside ? x.offset(pixel.sample, row, column, first_channel) : 0;
      const int64_t weights = filter.offset(channel, ky, kx, 0);
      for (int64_t i = 0; i < depth; ++i) {
        // Padding is multiplied too, so that a weight that is not finite reaches the borders.
        const double value = inside ? load_element(x.data, x.dtype, source + i * x.channel_stride) : 0;
        sum += value * load_element(filter.data, filter.dtype, weights + i * filter.channel_stride);
      }
    }
  }
  return sum;
}

}  // namespace

void conv_baseline(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  if (launch.sizing()) return;
  const Image x(args, args.x), residual(args, args.residual), y(args, args.y);
  const Filter filter(args);
  const int64_t work = shape.out_channels * shape.taps() * shape.group_in_channels();
  for_each_in_parallel(shape.out_pixels(), std::min(work, RowBands::kMinElements), launch, [&](int64_t index) {
    const int64_t line = index / shape.out_width;
    const Pixel pixel{line / shape.out_height, line % shape.out_height, index % shape.out_width};
    auto offset = [&](const Image& image, int64_t o) { return image.offset(pixel.sample, pixel.row, pixel.column, o); };
    ShortTileBuffer tile;
    for (int64_t first = 0; first < shape.out_channels; first += kShortTileWidth) {
      const int64_t count = std::min(kShortTileWidth, shape.out_channels - first);
      for (int64_t o = first; o < first + count; ++o) {
        double sum = window_sum(shape, x, filter, pixel, o);
        if (args.bias) sum += load_element(args.bias.data(), args.bias.dtype(), o * args.bias.stride(0));
        if (residual) sum += load_element(residual.data, residual.dtype, offset(residual, o));
        tile.values[o - first] = sum;
      }
      activate(args.act, args.act_param, tile.values, tile.values, count);
      for (int64_t i = 0; i < count; ++i) {
        store_element(y.data, y.dtype, offset(y, first + i), tile.values[i] * args.out_scale + args.out_shift);
      }
    }
  });
}

}  // namespace lightop::conv::LIGHTOP_ISA
