// Depthwise convolution. Vectors run across channels, and threads take bands of output rows.
//
// A strip of neighbouring output pixels stays in registers for its whole sum. Input pixels are reached through a
// table of pointers in which padding points at zeros, so borders cost the same as the interior, which matters on the
// small images where most of these layers are.
//
//   sliding  For kernels 3 or 5 wide at strides 1 and 2. The table has a line for each row of the kernel, and a pixel
//            that is loaded serves every window of the strip that covers it. With 32 registers a strip is two rows
//            high where their windows overlap, because reading the second-level cache is what limits one row.
//   taps     For any size, stride and dilation. The table has a line for each tap.
#include "conv/cpu/tactics.h"
#include "conv/cpu/tile.h"

namespace lightop::conv::LIGHTOP_ISA {
namespace {

// Eight sums hide the latency of two multiply-add units.
constexpr int kStripVectors = kLanes == 16 ? 1 : 2, kStripPixels = 8 / kStripVectors;
constexpr int64_t kTableSize = 8192, kMaxSegmentPixels = 64;

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// How many entries of a line some output pixels read.
constexpr int64_t line_length(int64_t pixels, int64_t width, int64_t stride) { return (pixels - 1) * stride + width; }

// The input pixels of a segment of a strip's output rows.
struct Table {
  int64_t lines, pitch;
  const float* entries[kTableSize];
};

// Each line of the table carries kWidth taps, and neighbouring outputs begin kStride entries apart. The windows of a
// strip's second row begin one line later.
template <int kWidth, int kStride, int kRows>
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
    const int64_t rows = shape_.batch * ceil_div(shape_.out_height, kRows);
    const double work = static_cast<double>(shape_.out_pixels() * shape_.out_channels) * (shape_.taps() + kTraffic);
    const int64_t bands = task_count(work, rows);
    launch.parallel_for(
        bands, [&](int64_t band) { run_rows(part_begin(rows, bands, band), part_begin(rows, bands, band + 1)); });
  }

 private:
  // The part of a strip that lies inside the result.
  struct Strip {
    int64_t entry, pixel;
    int rows, pixels;
  };

  // These count rows of strips.
  void run_rows(int64_t first, int64_t end) const {
    Table table;
    table.lines = shape_.taps() / kWidth + kRows - 1;
    const int64_t fitting = (kTableSize / table.lines - kWidth) / kStride + 1;
    const int64_t segment = std::min(fitting / kStripPixels * kStripPixels, kMaxSegmentPixels);
    const int64_t width = shape_.out_width, per_sample = ceil_div(shape_.out_height, kRows);
    for (int64_t index = first; index < end; ++index) {
      const int64_t sample = index / per_sample, row = index % per_sample * kRows;
      const int rows = std::min<int64_t>(kRows, shape_.out_height - row);
      for (int64_t column = 0; column < width; column += segment) {
        const int64_t count = std::min(segment, width - column);
        const int64_t pixel = (sample * shape_.out_height + row) * width + column;
        table.pitch = line_length(round_up(count, kStripPixels), kWidth, kStride);
        fill(table, sample, row, column);
        for (int64_t at = 0; at < count; at += kStripPixels) {
          run_strip(table,
                    {at * kStride, pixel + at, rows, static_cast<int>(std::min<int64_t>(kStripPixels, count - at))});
        }
        for (int r = 0; r < rows; ++r) epilogue_.second_pass(pixel + r * width, count, 0, shape_.out_channels);
      }
    }
  }

  void fill(Table& table, int64_t sample, int64_t out_row, int64_t out_column) const {
    const int64_t channels = shape_.in_channels, pitch = table.pitch;
    const int64_t top = out_row * shape_.stride_h - shape_.pad_top;
    const int64_t step = kWidth == 1 ? shape_.stride_w : 1;
    const float** line = table.entries;
    for (int64_t ky = 0; ky < shape_.kernel_h + kRows - 1; ++ky) {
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

  [[gnu::flatten, gnu::noinline]] void run_strip(const Table& table, const Strip& strip) const {
    const int64_t channels = shape_.out_channels;
    int64_t at = 0;
    for (; at + kStripVectors * kLanes <= channels; at += kStripVectors * kLanes) {
      sum_tile<kStripVectors>(table, strip, WholeStep{at + (kStripVectors - 1) * kLanes});
    }
    if (kStripVectors > 1 && at + kLanes <= channels) sum_tile<1>(table, strip, WholeStep{at}), at += kLanes;
    if (at < channels) sum_tile<1>(table, strip, TailStep{at, static_cast<int>(channels - at)});
  }

  // A strip walks its pixels side by side, which the processor's own prefetcher does not follow. So each tile fetches a
  // part of what the next strip reads and writes.
  template <int kVectors>
  LIGHTOP_INLINE void fetch_share_of_next_strip(const Table& table, const Strip& strip, int64_t channel) const {
    constexpr int kCacheLines = ceil_div(kStripPixels * kStride * kVectors * kLanes, kPanelLanes);
    const int64_t ahead = (shape_.in_channels + channel) * kStripPixels * kStride;
    const float* const* line = table.entries + (table.lines - 1) * table.pitch + strip.entry + kWidth - 1;
    for (int64_t left = kWidth == 1 ? 1 : table.lines; left > 0; --left, line -= table.pitch) {
      unrolled<kCacheLines>([&](auto i) { __builtin_prefetch(*line + ahead + i() * kPanelLanes); });
    }
    const float* result = epilogue_.y + (strip.pixel + kStripPixels) * shape_.out_channels + channel * kStripPixels;
    for (int row = 0; row < kRows; ++row, result += shape_.out_width * shape_.out_channels) {
      unrolled<ceil_div(kCacheLines, kStride)>([&](auto i) { __builtin_prefetch(result + i() * kPanelLanes, 1); });
    }
  }

  template <int kVectors, class Step>
  LIGHTOP_INLINE void sum_tile(const Table& table, const Strip& strip, Step last) const {
    using Sums = SumTile<kStripPixels, kVectors>;
    constexpr int64_t kLineWeights = kWidth * kPanelLanes;
    fetch_share_of_next_strip<kVectors>(table, strip, last.at - (kVectors - 1) * kLanes);
    Sums tiles[kRows];
    unrolled<kRows>([&](auto r) { tiles[r].start(epilogue_, last); });
    const int64_t own_lines = table.lines - (kRows - 1);
    const float* weights = weights_ + panel_offset(last.at - (kVectors - 1) * kLanes, own_lines * kWidth);
    const float* const* line = table.entries + strip.entry;
    // Adds a line to `count` rows from `first`.
    auto add_line = [&](auto first, auto count) {
      unrolled<kVectors>([&](auto v) {
        Vec factors[count()][kWidth];
        unrolled<count() * kWidth>([&](auto i) {
          constexpr int kRow = i() / kWidth, kTap = i() % kWidth;
          factors[kRow][kTap] =
              WholeStep{kTap * kPanelLanes + v() * kLanes - (first() + kRow) * kLineWeights}.load(weights);
        });
        unrolled<line_length(kStripPixels, kWidth, kStride)>([&](auto position) {
          const Vec value = Sums::template step_of<v()>(last).load(line[position]);
          unrolled<count() * kStripPixels>([&](auto i) {
            constexpr int kRow = i() / kStripPixels, kPixel = i() % kStripPixels, kTap = position() - kPixel * kStride;
            if constexpr (kTap >= 0 && kTap < kWidth) {
              multiply_add(tiles[first() + kRow].sums[kPixel][v], value, factors[kRow][kTap]);
            }
          });
        });
      });
      line += table.pitch, weights += kLineWeights;
    };
    if constexpr (kRows == 2) add_line(Constant<0>{}, Constant<1>{});
    int64_t shared_lines = own_lines - (kRows - 1);
    do add_line(Constant<0>{}, Constant<kRows>{});
    while (--shared_lines > 0);
    if constexpr (kRows == 2) add_line(Constant<1>{}, Constant<1>{});
    unrolled<kRows>([&](auto r) {
      if (r() < strip.rows) tiles[r].finish(epilogue_, last, strip.pixel + r() * shape_.out_width, strip.pixels);
    });
  }

  const ConvShape& shape_;
  const float *weights_, *x_;
  float* zeros_;
  Epilogue epilogue_;
};

template <int kWidth, int kStride, int kRows = 1>
void depthwise(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  const Depthwise<kWidth, kStride, kRows> kernel(args, shape, launch);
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
    if constexpr (kLanes == 16) {
      const bool rows_overlap = shape.stride_h == 1 && shape.dilation_h == 1 && shape.kernel_h > 1;
      // An odd last row costs as much as two.
      if (rows_overlap && shape.stride_w == 1 && (shape.out_height % 2 == 0 || shape.out_height > 5)) {
        return depthwise<width(), 1, 2>(args, shape, launch);
      }
    }
    with_constant<1, 2>(shape.stride_w, [&](auto stride) { depthwise<width(), stride()>(args, shape, launch); });
  });
}

}  // namespace lightop::conv::LIGHTOP_ISA
