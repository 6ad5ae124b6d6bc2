// Pointwise, general and grouped convolution, as a product of pixels' windows with panels of weights.
//
// A tile of up to six pixels by a column of output channels stays in registers for its whole sum, so each weight that
// is loaded feeds six multiply-adds, and the result is written once. Windows are read where they lie, as runs of
// consecutive floats: a whole row of the kernel where taps are adjacent, which makes a 3-channel stem efficient too.
//
//   pixel-major    Threads take bands of pixels, and each tile of pixels meets every column. For small weights:
//                  x and the result stream through once, in order.
//   channel-major  Threads take columns, and each column meets a block of pixels that stays in cache. For large
//                  weights, which stream through once a block, with the next column fetched ahead. A pointwise
//                  column that would not stay in cache itself goes in slices of its depth.
//
// Every sum has the same order in both, so the bits depend on neither the tactic nor the threads.
#include <array>

#include "conv/cpu/tactics.h"
#include "conv/cpu/tile.h"

namespace lightop::conv::LIGHTOP_ISA {
namespace {

// With the weights and one broadcast value, these fill the 16 or 32 vector registers.
constexpr int kTilePixels = 6, kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kColumnWidth = kTileVectors * kLanes;
constexpr int64_t kColumnPanels = ceil_div(kColumnWidth, kPanelLanes);
// A wide column is fetched ahead as two halves at once, so that the few tiles of a small image can fetch all of it.
constexpr int64_t kFetchedPanels = ceil_div(kColumnPanels, 2);
constexpr int64_t kMaxBlockPixels = 64 * kTilePixels;
constexpr int64_t kSliceFloats = 48 << 10;  // two fit the second-level cache, beside a block of x
constexpr int kUnroll = 4;

// A window is `rows` x `runs` runs of `run_length` floats.
struct Window {
  Window(const ConvShape& shape, const PaddedImage& x)
      : rows(shape.kernel_h),
        runs(shape.kernel_w),
        run_length(shape.group_in_channels()),
        depth(rows * runs * run_length) {
    const int64_t run_stride = shape.dilation_w * shape.in_channels;
    run_gap = run_stride - run_length;
    row_gap = shape.dilation_h * x.width * shape.in_channels - (runs - 1) * run_stride - run_length;
    if (run_gap == 0) run_length *= runs, runs = 1;
  }

  int64_t rows, runs;
  uint64_t run_length;
  int64_t depth;
  int64_t run_gap, row_gap;    // from the end of a run to the next in its row, or to the next row
  int64_t to_second_half = 0;  // of what is fetched ahead
  bool resumes = false;        // it is a slice, and the result holds the sums of those before it
};

struct Column {
  const float* weights;
  int64_t in_channel, out_channel, width;
};

// `ahead` is memory to bring into cache meanwhile, at one line for each kUnroll steps of the sum.
template <int kPixels, int kVectors, bool kWhole>
[[gnu::flatten]] void multiply_tile(const Window& window, const Epilogue& epilogue, const Column& column,
                                    const float* const* origins, int64_t first_pixel, const float* ahead) {
  const int64_t last_channel = column.out_channel + (kVectors - 1) * kLanes;
  const auto last = [&] {
    if constexpr (kWhole) {
      return WholeStep{last_channel};
    } else {
      return TailStep{last_channel, static_cast<int>(column.width - (kVectors - 1) * kLanes)};
    }
  }();
  SumTile<kPixels, kVectors> tile;
  window.resumes ? tile.resume(epilogue, last, first_pixel) : tile.start(epilogue, last);
  const float* pixels[kPixels];
  unrolled<kPixels>([&](auto p) { pixels[p] = origins[p]; });
  const float* weights = column.weights;
  const int64_t depth = window.depth, to_second_half = window.to_second_half;

  auto add_products = [&](int64_t at) {
    Vec factors[kVectors];
    unrolled<kVectors>([&](auto v) { factors[v] = WholeStep{panel_offset(v() * kLanes, depth)}.load(weights); });
    unrolled<kPixels>([&](auto p) {
      const Vec value = splat(pixels[p][at]);
      unrolled<kVectors>([&](auto v) { multiply_add(tile.sums[p][v], value, factors[v]); });
    });
    weights += kPanelLanes;
  };
  int64_t at = column.in_channel, rows_left = window.rows, runs_left = window.runs;
  while (true) {
    for (int64_t left = window.run_length / kUnroll; left > 0; --left) {
      __builtin_prefetch(ahead, 0, 2);
      if constexpr (kColumnPanels > 1) __builtin_prefetch(ahead + to_second_half, 0, 2);
      unrolled<kUnroll>([&](auto step) { add_products(at + step()); });
      at = opaque(at + kUnroll), weights = opaque(weights), ahead = opaque(ahead + kPanelLanes);
    }
    for (int64_t left = window.run_length % kUnroll; left > 0; left = opaque(left - 1)) {
      add_products(at);
      at = opaque(at + 1), weights = opaque(weights);
    }
    if (--runs_left > 0) {
      at += window.run_gap;
    } else if (--rows_left > 0) {
      at += window.row_gap, runs_left = window.runs;
    } else {
      break;
    }
  }
  tile.finish(epilogue, last, first_pixel);
}

using TileFunction = decltype(&multiply_tile<1, 1, true>);

template <int... kIndices>
constexpr std::array<TileFunction, sizeof...(kIndices)> tile_functions(std::integer_sequence<int, kIndices...>) {
  return {
      multiply_tile<kIndices % kTilePixels + 1, kIndices / kTilePixels / 2 + 1, kIndices / kTilePixels % 2 == 0>...};
}

TileFunction tile_function(int64_t pixels, uint64_t width) {
  static constexpr auto kFunctions = tile_functions(std::make_integer_sequence<int, kTileVectors * 2 * kTilePixels>{});
  return kFunctions[((width - 1) / kLanes * 2 + (width % kLanes != 0)) * kTilePixels + pixels - 1];
}

class Product {
 public:
  Product(const ConvArgs& args, const ConvShape& shape, Launch& launch)
      : shape_(shape),
        weights_(weight_panels(args, shape, shape.groups, launch)),
        x_(args, shape, launch),
        window_(shape, x_),
        epilogue_(args, shape, launch),
        group_inputs_(shape.group_in_channels()),
        group_outputs_(shape.group_out_channels()),
        group_columns_(ceil_div(group_outputs_, kColumnWidth)) {}

  int64_t columns() const { return shape_.groups * group_columns_; }
  // In multiply-adds. Fetching a weight that few pixels share costs as much as several.
  double work() const {
    return static_cast<double>(shape_.out_pixels() + kTilePixels) * columns() * kColumnWidth * window_.depth;
  }

  void run_pixel_major(int64_t first_pixel, int64_t count) const {
    const float* origins[kMaxBlockPixels];
    find_origins(first_pixel, count, origins);
    // In a pointwise layer, each column fetches a share of the next tile's pixels.
    const bool is_pointwise = shape_.taps() == 1;
    const int64_t share = is_pointwise ? window_.depth / kUnroll * kPanelLanes : 0;
    for_each_pixel_tile(count, [&](int64_t at, int64_t pixels) {
      const float* next_pixels = is_pointwise ? origins[at + pixels - 1] + shape_.in_channels : weights_;
      for (int64_t group = 0; group < shape_.groups; ++group) {
        for (int64_t index = 0; index < group_columns_; ++index) {
          const Column column = column_of(group, index);
          tile_function(pixels, column.width)(window_, epilogue_, column, origins + at, first_pixel + at,
                                              next_pixels + index * share);
        }
      }
      epilogue_.second_pass(first_pixel + at, pixels, 0, shape_.out_channels);
    });
  }

  void run_channel_major(int64_t first_pixel, int64_t count, int64_t first_column, int64_t end_column) const {
    const float* origins[kMaxBlockPixels];
    find_origins(first_pixel, count, origins);
    const int64_t depth = window_.depth;
    const bool is_one_run = window_.rows * window_.runs == 1;
    const int64_t slices = is_one_run ? ceil_div(depth * kColumnWidth, kSliceFloats) : 1;
    const Epilogue unfinished = epilogue_.without_finish();
    for (int64_t index = first_column; index < end_column; ++index) {
      const Column whole = column_of(index / group_columns_, index % group_columns_);
      for (int64_t slice = 0; slice < slices; ++slice) {
        const int64_t first = part_begin(depth, slices, slice), end = part_begin(depth, slices, slice + 1);
        Window window = window_;
        window.to_second_half = kFetchedPanels * depth * kPanelLanes;
        if (slices > 1) window.run_length = end - first, window.resumes = slice > 0;
        const Column column{whole.weights + first * kPanelLanes, whole.in_channel + first, whole.out_channel,
                            whole.width};
        const float* next = whole.weights + (end < depth ? end : kColumnPanels * depth) * kPanelLanes;
        // The last few tiles each fetch a share of one panel of the next slice.
        const int64_t share = (end - first) / kUnroll * kPanelLanes;
        int64_t tiles_left = ceil_div(count, kTilePixels);
        for_each_pixel_tile(count, [&](int64_t at, int64_t pixels) {
          const int64_t turn = kFetchedPanels * kUnroll - tiles_left--;
          const float* ahead = turn < 0 || count <= 3 * kTilePixels
                                   ? column.weights
                                   : next + turn / kUnroll * depth * kPanelLanes + turn % kUnroll * share;
          tile_function(pixels, column.width)(window, end < depth ? unfinished : epilogue_, column, origins + at,
                                              first_pixel + at, ahead);
        });
      }
      epilogue_.second_pass(first_pixel, count, whole.out_channel, whole.width);
    }
  }

 private:
  // Tiles of nearly equal size, since one of very few pixels would wait on the latency of its sums.
  template <class Body>
  static void for_each_pixel_tile(int64_t count, Body body) {
    const int64_t tiles = ceil_div(count, kTilePixels), size = count / tiles, longer = count % tiles;
    for (int64_t tile = 0; tile < tiles; ++tile) body(tile * size + std::min(tile, longer), size + (tile < longer));
  }

  Column column_of(int64_t group, int64_t index) const {
    const int64_t within = index * kColumnWidth;
    const int64_t lane = group * round_up(group_outputs_, kPanelLanes) + within;
    return {weights_ + panel_offset(lane, window_.depth), group * group_inputs_, group * group_outputs_ + within,
            std::min(kColumnWidth, group_outputs_ - within)};
  }

  // Where each output pixel's window begins.
  void find_origins(int64_t first_pixel, int64_t count, const float** origins) const {
    int64_t column = first_pixel % shape_.out_width;
    for (int64_t line = first_pixel / shape_.out_width; count > 0; ++line, column = 0) {
      const int64_t row = line / shape_.out_height * x_.height + line % shape_.out_height * shape_.stride_h;
      const int64_t run = std::min(count, shape_.out_width - column), step = shape_.stride_w * shape_.in_channels;
      const float* start = x_.data + row * x_.width * shape_.in_channels + column * step;
      for (int64_t i = 0; i < run; ++i) origins[i] = start + i * step;
      origins += run, count -= run;
    }
  }

  const ConvShape& shape_;
  const float* weights_;
  PaddedImage x_;
  Window window_;
  Epilogue epilogue_;
  int64_t group_inputs_, group_outputs_, group_columns_;
};

}  // namespace

// Huge pads or dilations would make the padded copy of x dwarf both x and all that is read of it.
bool gemm_can_run(const ConvShape& shape) {
  constexpr double kMostGrowth = 16;
  const double padded = static_cast<double>(shape.rows_reached()) * shape.columns_reached();
  const double read = static_cast<double>(shape.out_height * shape.out_width) * shape.taps();
  return padded <= kMostGrowth * std::max<double>(shape.height * shape.width, read);
}

void gemm_pixel_major(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  const Product product(args, shape, launch);
  if (launch.sizing()) return;
  const int64_t pixels = shape.out_pixels(), tiles = ceil_div(pixels, kTilePixels);
  const int64_t bands = task_count(product.work(), tiles / 4);
  launch.parallel_for(bands, [&](int64_t band) {
    const int64_t end = std::min(pixels, part_begin(tiles, bands, band + 1) * kTilePixels);
    for (int64_t first = part_begin(tiles, bands, band) * kTilePixels; first < end; first += kMaxBlockPixels) {
      product.run_pixel_major(first, std::min(kMaxBlockPixels, end - first));
    }
  });
}

void gemm_channel_major(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  // A block's part of x should leave room for weights in the second-level cache. But it needs enough tiles to fetch the
  // whole of the next column.
  constexpr int64_t kBlockFloats = 56 << 10, kMinBlockPixels = (8 * kColumnPanels + 1) * kTilePixels;
  const Product product(args, shape, launch);
  if (launch.sizing()) return;
  const int64_t fresh_taps = std::min(shape.kernel_h, shape.stride_h) * std::min(shape.kernel_w, shape.stride_w);
  const int64_t block_pixels =
      std::clamp(kBlockFloats / (fresh_taps * shape.group_in_channels()), kMinBlockPixels, kMaxBlockPixels);
  const int64_t pixels = shape.out_pixels(), columns = product.columns(), needed = ceil_div(pixels, block_pixels);
  const int64_t blocks = needed == 1 ? 1 : round_up(needed, 2), parts = task_count(product.work() / blocks, columns);
  launch.parallel_for(blocks * parts, [&](int64_t task) {
    const int64_t block = task / parts, part = task % parts, first = part_begin(pixels, blocks, block);
    product.run_channel_major(first, part_begin(pixels, blocks, block + 1) - first, part_begin(columns, parts, part),
                              part_begin(columns, parts, part + 1));
  });
}

}  // namespace lightop::conv::LIGHTOP_ISA
