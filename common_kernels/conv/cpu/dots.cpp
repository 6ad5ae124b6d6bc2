// Convolution with one or two filters, as in a detector's heads. Vectors run along the window, because across so few
// output channels they would be nearly empty. Threads take bands of output rows.
#include "conv/cpu/tactics.h"
#include "conv/cpu/tile.h"

namespace lightop::conv::LIGHTOP_ISA {
namespace {

constexpr int kStripPixels = 8;

class DotProducts {
 public:
  DotProducts(const ConvArgs& args, const ConvShape& shape, Launch& launch)
      : shape_(shape),
        run_length_(shape.kernel_w * shape.in_channels),
        panel_(weight_panels(args, shape, 1, launch)),
        filters_(launch.take<float>(shape.out_channels, shape.kernel_h, run_length_)),
        x_(args, shape, launch),
        epilogue_(args, shape, launch) {}

  void run(const Launch& launch) const {
    const int64_t depth = shape_.kernel_h * run_length_, rows = shape_.batch * shape_.out_height;
    for (int64_t filter = 0; filter < shape_.out_channels; ++filter) {
      for (int64_t i = 0; i < depth; ++i) filters_[filter * depth + i] = panel_[i * kPanelLanes + filter];
    }
    const int64_t bands = task_count(static_cast<double>(shape_.out_pixels()) * shape_.out_channels * depth, rows);
    launch.parallel_for(bands, [&](int64_t band) {
      for (int64_t row = part_begin(rows, bands, band); row < part_begin(rows, bands, band + 1); ++row) {
        for (int64_t column = 0; column < shape_.out_width; column += kStripPixels) run_strip(row, column);
        epilogue_.second_pass(row * shape_.out_width, shape_.out_width, 0, shape_.out_channels);
      }
    });
  }

 private:
  [[gnu::flatten]] void run_strip(int64_t out_row, int64_t column) const {
    const int count = std::min<int64_t>(kStripPixels, shape_.out_width - column);
    const int64_t top = out_row / shape_.out_height * x_.height + out_row % shape_.out_height * shape_.stride_h;
    const int64_t pitch = x_.width * shape_.in_channels, step = shape_.stride_w * shape_.in_channels;
    for (int64_t filter = 0; filter < shape_.out_channels; ++filter) {
      Vec sums[kStripPixels] = {};
      for (int64_t ky = 0; ky < shape_.kernel_h; ++ky) {
        const float* weights = filters_ + (filter * shape_.kernel_h + ky) * run_length_;
        const float *first = x_.data + (top + ky * shape_.dilation_h) * pitch + column * step, *runs[kStripPixels];
        unrolled<kStripPixels>([&](auto p) { runs[p] = first + std::min(p(), count - 1) * step; });
        for_each_step(run_length_, [&](auto s) {
          const Vec factors = s.load(weights);
          unrolled<kStripPixels>([&](auto p) { multiply_add(sums[p], s.load(runs[p]), factors); });
        });
      }
      const TailStep channel{filter, 1};
      SumTile<kStripPixels, 1> tile;
      tile.start(epilogue_, channel);
      unrolled<kStripPixels>([&](auto p) { tile.sums[p][0] += sum_of_lanes(sums[p]); });
      tile.finish(epilogue_, channel, out_row * shape_.out_width + column, count);
    }
  }

  const ConvShape& shape_;
  int64_t run_length_;  // of a row of the window, whose taps are adjacent
  const float* panel_;
  float* filters_;
  PaddedImage x_;
  Epilogue epilogue_;
};

}  // namespace

bool dot_products_can_run(const ConvShape& shape) {
  constexpr int64_t kMostFilters = 2, kShortestRun = 32;
  return gemm_can_run(shape) && shape.groups == 1 && shape.dilation_w == 1 && shape.out_channels <= kMostFilters &&
         shape.kernel_w * shape.in_channels >= kShortestRun;
}

void dot_products(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  const DotProducts kernel(args, shape, launch);
  if (!launch.sizing()) kernel.run(launch);
}

}  // namespace lightop::conv::LIGHTOP_ISA
