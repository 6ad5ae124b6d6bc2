// Depthwise convolution. Vectors run across channels, and threads take bands of output rows.
//
// A strip of neighbouring output pixels stays in registers for its whole sum. Input pixels are reached through a
// table of pointers in which padding points at zeros, so borders cost the same as the interior, which matters on the
// small images where most of these layers are.
//
//   sliding  For kernels 3 or 5 wide at strides 1 and 2. The table has a line for each row of the kernel, and a pixel
//            that is loaded serves every window of the strip that covers it.
//   taps     For any size, stride and dilation. The table has a line for each tap.
#include "conv/cpu/tactics.h"
#include "conv/cpu/tile.h"

namespace lightop::conv::LIGHTOP_ISA {
namespace {

// Eight sums hide the latency of two multiply-add units.
constexpr int kStripVectors = kLanes == 16 ? 1 : 2, kStripPixels = 8 / kStripVectors;
constexpr int64_t kTableSize = 8192, kMaxSegmentPixels = 64;

// How many entries of a line some output pixels read.
constexpr int64_t line_length(int64_t pixels, int64_t width, int64_t stride) { return (pixels - 1) * stride + width; }

// The input pixels of a segment of one output row.
struct Table {
  int64_t lines, pitch;
  const float* entries[kTableSize];
};

// Each line of the table carries kWidth taps, and neighbouring outputs begin kStride entries apart.
template <int kWidth, int kStride>
class Depthwise {
 public:
  Depthwise(const ConvArgs& args, const ConvShape& shape, Launch& launch)
      : shape_(shape),
        weights_(weight_panels(args, shape, 1, launch)),
        x_(dense_nhwc(args, args.x, launch)),
        zeros_(launch.take<float>(shape.in_channels)),
        epilogue_(args, shape, launch) {}

  void run(const Launch& launch) const {
    // Moving a pixel's channel in and out costs about this many multiply-adds.
    constexpr int64_t kTraffic = 16;
    std::fill_n(zeros_, shape_.in_channels, 0.f);
    const int64_t rows = shape_.batch * shape_.out_height;
    const double work = static_cast<double>(shape_.out_pixels() * shape_.out_channels) * (shape_.taps() + kTraffic);
    const int64_t bands = task_count(work, rows);
    launch.parallel_for(
        bands, [&](int64_t band) { run_rows(part_begin(rows, bands, band), part_begin(rows, bands, band + 1)); });
  }

 private:
  void run_rows(int64_t first_row, int64_t end_row) const {
    Table table;
    table.lines = shape_.taps() / kWidth;
    const int64_t fitting = (kTableSize / table.lines - kWidth) / kStride + 1;
    const int64_t segment = std::min(fitting / kStripPixels * kStripPixels, kMaxSegmentPixels);
    for (int64_t row = first_row; row < end_row; ++row) {
      for (int64_t column = 0; column < shape_.out_width; column += segment) {
        const int64_t count = std::min(segment, shape_.out_width - column), pixel = row * shape_.out_width + column;
        table.pitch = line_length(round_up(count, kStripPixels), kWidth, kStride);
        fill(table, row, column);
        for (int64_t at = 0; at < count; at += kStripPixels) {
          run_strip(table, at * kStride, pixel + at, std::min<int64_t>(kStripPixels, count - at));
        }
        epilogue_.second_pass(pixel, count, 0, shape_.out_channels);
      }
    }
  }

  void fill(Table& table, int64_t out_row, int64_t out_column) const {
    const int64_t sample = out_row / shape_.out_height, channels = shape_.in_channels, pitch = table.pitch;
    const int64_t top = out_row % shape_.out_height * shape_.stride_h - shape_.pad_top;
    const int64_t step = kWidth == 1 ? shape_.stride_w : 1;
    const float** line = table.entries;
    for (int64_t ky = 0; ky < shape_.kernel_h; ++ky) {
      const int64_t row = top + ky * shape_.dilation_h;
      for (int64_t kx = 0; kx < shape_.kernel_w; kx += kWidth, line += pitch) {
        int64_t column = out_column * shape_.stride_w - shape_.pad_left + kx * shape_.dilation_w, entry = 0;
        if (row >= 0 && row < shape_.height) {
          for (; entry < pitch && column < 0; ++entry, column += step) line[entry] = zeros_;
          const int64_t end = std::min(pitch, entry + ceil_div(shape_.width - column, step));
          int64_t offset = ((sample * shape_.height + row) * shape_.width + column) * channels;
          for (; entry < end; ++entry, offset += step * channels) line[entry] = x_ + offset;
        }
        for (; entry < pitch; ++entry) line[entry] = zeros_;
      }
    }
  }

  [[gnu::flatten, gnu::noinline]] void run_strip(const Table& table, int64_t entry, int64_t pixel, int count) const {
    const int64_t channels = shape_.out_channels;
    int64_t at = 0;
    for (; at + kStripVectors * kLanes <= channels; at += kStripVectors * kLanes) {
      sum_tile<kStripVectors>(table, entry, pixel, count, WholeStep{at + (kStripVectors - 1) * kLanes});
    }
    if (kStripVectors > 1 && at + kLanes <= channels)
      sum_tile<1>(table, entry, pixel, count, WholeStep{at}), at += kLanes;
    if (at < channels) sum_tile<1>(table, entry, pixel, count, TailStep{at, static_cast<int>(channels - at)});
  }

  template <int kVectors, class Step>
  LIGHTOP_INLINE void sum_tile(const Table& table, int64_t entry, int64_t pixel, int count, Step last) const {
    using Sums = SumTile<kStripPixels, kVectors>;
    Sums tile;
    tile.start(epilogue_, last);
    const float* weights = weights_ + panel_offset(last.at - (kVectors - 1) * kLanes, table.lines * kWidth);
    const float* const* line = table.entries + entry;
    int64_t lines_left = table.lines;
    do {
      unrolled<kVectors>([&](auto v) {
        Vec factors[kWidth];
        unrolled<kWidth>([&](auto tap) { factors[tap] = WholeStep{tap() * kPanelLanes + v() * kLanes}.load(weights); });
        unrolled<line_length(kStripPixels, kWidth, kStride)>([&](auto position) {
          const Vec value = Sums::template step_of<v()>(last).load(line[position]);
          unrolled<kStripPixels>([&](auto p) {
            constexpr int kTap = position() - p() * kStride;
            if constexpr (kTap >= 0 && kTap < kWidth) tile.sums[p][v] += value * factors[kTap];
          });
        });
      });
      line += table.pitch, weights += kWidth * kPanelLanes;
    } while (--lines_left > 0);
    tile.finish(epilogue_, last, pixel, count);
  }

  const ConvShape& shape_;
  const float *weights_, *x_;
  float* zeros_;
  Epilogue epilogue_;
};

template <int kWidth, int kStride>
void depthwise(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  const Depthwise<kWidth, kStride> kernel(args, shape, launch);
  if (!launch.sizing()) kernel.run(launch);
}

}  // namespace

bool depthwise_taps_can_run(const ConvShape& shape) {
  return shape.is_depthwise() && shape.taps() * kStripPixels <= kTableSize;
}

void depthwise_taps(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  depthwise<1, 1>(args, shape, launch);
}

// Its table is never the larger of the two.
bool depthwise_sliding_can_run(const ConvShape& shape) {
  return depthwise_taps_can_run(shape) && (shape.kernel_w == 3 || shape.kernel_w == 5) && shape.stride_w <= 2 &&
         shape.dilation_w == 1;
}

void depthwise_sliding(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  with_constant<3, 5>(shape.kernel_w, [&](auto width) {
    with_constant<1, 2>(shape.stride_w, [&](auto stride) { depthwise<width(), stride()>(args, shape, launch); });
  });
}

}  // namespace lightop::conv::LIGHTOP_ISA
