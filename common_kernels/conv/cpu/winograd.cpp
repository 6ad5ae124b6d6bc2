// 3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiply-adds.
//
// The result is cut into tiles of 4x4 pixels. Their patches of the image and the filters are each transformed to 36
// points, each point is a matrix product over the input channels, and the 36 sums are transformed back.
//
// Transformed filters are four times as large, so they are never stored: reading them from memory would cost more than
// making them. Blocks of tiles meet columns of output channels in one of two orders:
//
//   tile-major    For small weights, which are transformed first. Threads take blocks, and a block's patches and sums
//                 never leave the cache.
//   column-major  For large weights. The patches of a few blocks are transformed first. Threads take columns, and
//                 transform their filters some channels at a time, just before they are multiplied.
//
// The transforms spread an infinity or a NaN over a whole tile, so a tile that comes out with one is summed directly.
#include "conv/cpu/scratch.h"
#include "conv/cpu/tactics.h"
#include "conv/cpu/tile.h"
#include "conv/cpu/winograd_transforms.h"

namespace lightop::conv::LIGHTOP_ISA {
namespace {

constexpr int64_t kSide = 4, kPatchSide = 6, kPoints = kPatchSide * kPatchSide;
// With the filters and one broadcast value, a group of tiles by a column fills the registers.
constexpr int kGroupTiles = kLanes == 16 ? 12 : 6, kColumnVectors = 2;
constexpr int64_t kColumnWidth = kColumnVectors * kLanes;

// 36 matrices. They begin an odd number of cache lines apart, so that a transform's accesses fall in different sets.
struct Points {
  static int64_t pitch_for(int64_t floats) { return (ceil_div(floats, kPanelLanes) | 1) * kPanelLanes; }
  static int64_t size_for(int64_t floats) { return kPoints * pitch_for(floats); }
  Points(float* data, int64_t floats) : data(data), pitch(pitch_for(floats)) {}

  float* operator[](int64_t point) const { return data + point * pitch; }
  float* end() const { return (*this)[kPoints]; }

  float* data;
  int64_t pitch;
};

struct Range {
  int64_t first, count;
};

// One point's product for a group of tiles.
struct GroupProduct {
  const float* patches;  // [vectors of channels, the block's tiles, kLanes]
  const float* filters;  // [depth, kColumnWidth]
  float* sums;           // [tiles, kColumnWidth]
  const float* ahead;    // patches to bring into cache meanwhile
  int64_t block_tiles, depth;
  bool continues;  // the sums of earlier channels
};

template <int kTiles, int kVectors>
[[gnu::flatten]] void multiply_group(const GroupProduct& product) {
  Vec sums[kTiles][kVectors] = {};
  auto for_each_sum = [&](auto body) {
    unrolled<kTiles>([&](auto t) {
      unrolled<kVectors>([&](auto v) { body(sums[t][v], WholeStep{t() * kColumnWidth + v() * kLanes}); });
    });
  };
  const float *patches = product.patches, *filters = product.filters, *ahead = product.ahead;
  for (int64_t left = product.depth; left > 0; left -= kLanes, patches += (product.block_tiles - 1) * kLanes) {
    const float* const end = patches + std::min<int64_t>(left, kLanes);
    do {
      __builtin_prefetch(ahead);
      Vec factors[kVectors];
      unrolled<kVectors>([&](auto v) { factors[v] = WholeStep{v() * kLanes}.load(filters); });
      unrolled<kTiles>([&](auto t) {
        const Vec value = splat(patches[t() * kLanes]);
        unrolled<kVectors>([&](auto v) { multiply_add(sums[t][v], value, factors[v]); });
      });
      patches = opaque(patches + 1), filters = opaque(filters + kColumnWidth), ahead = opaque(ahead + kTiles);
    } while (patches != end);
  }
  float* const target = product.sums;
  if (product.continues) for_each_sum([&](Vec& sum, WholeStep step) { sum += step.load(target); });
  for_each_sum([&](Vec sum, WholeStep step) { step.store(target, sum); });
}

template <int... kIndices>
constexpr auto group_functions(std::integer_sequence<int, kIndices...>) {
  return std::array{&multiply_group<kIndices % kGroupTiles + 1, kIndices / kGroupTiles + 1>...};
}

int64_t tile_count(const ConvShape& shape) {
  return shape.batch * ceil_div(shape.out_height, kSide) * ceil_div(shape.out_width, kSide);
}

class Winograd {
 public:
  Winograd(const ConvArgs& args, const ConvShape& shape, Launch& launch)
      : shape_(shape),
        weights_(weight_panels(args, shape, 1, launch)),
        x_(dense_nhwc(args, args.x, launch)),
        zeros_(launch.take<float>(shape.in_channels)),
        epilogue_(args, shape, launch),
        tiles_(tile_count(shape)),
        columns_(ceil_div(shape.out_channels, kColumnWidth)),
        padded_channels_(round_up(shape.in_channels, kLanes)) {
    if (!launch.sizing()) std::fill_n(zeros_, shape.in_channels, 0.f);
  }

  bool prefers_tile_major() const {
    constexpr int64_t kCachedFloats = 320 << 10;
    return tiles_ > kMostBlockTiles && kPoints * shape_.in_channels * columns_ * kColumnWidth <= kCachedFloats;
  }

  void run_tile_major(Launch& launch) const {
    constexpr int64_t kPatchFloats = 32 << 10, kLeastBlockTiles = 12;
    const int64_t depth = shape_.in_channels, filter_floats = depth * kColumnWidth;
    const int64_t fitting = kPatchFloats / (kPoints * padded_channels_) / kGroupTiles * kGroupTiles;
    const int64_t size = std::clamp(fitting, kLeastBlockTiles, kMostBlockTiles), blocks = ceil_div(tiles_, size);
    const int64_t tasks = task_count(work(), std::min(blocks, Scratch::kMostTasks));
    float* const all_filters = launch.take<float>(columns_, Points::size_for(filter_floats));
    Scratch scratch(launch, tasks, Points::size_for(size * padded_channels_) + Points::size_for(size * kColumnWidth));
    if (launch.sizing()) return;
    auto filters = [&](int64_t column) {
      return Points(all_filters + column * Points::size_for(filter_floats), filter_floats);
    };
    launch.parallel_for(columns_, [&](int64_t column) { transform_filters(column, {0, depth}, filters(column)); });
    launch.parallel_for(tasks, [&](int64_t task) {
      scratch.lend([&](float* memory) {
        const Points patches(memory, size * padded_channels_), sums(patches.end(), size * kColumnWidth);
        const int64_t end = part_begin(blocks, tasks, task + 1);
        for (int64_t index = part_begin(blocks, tasks, task); index < end; ++index) {
          const Range block{index * size, std::min(size, tiles_ - index * size)};
          for (int64_t tile = 0; tile < block.count; ++tile) transform_patch(block, tile, patches);
          for (int64_t column = 0; column < columns_; ++column) {
            for (int64_t point = 0; point < kPoints; ++point) {
              multiply(point, patches, filters(column), sums, block.count, {0, depth}, vectors_of(column));
            }
            finish(block, column, sums);
          }
        }
      });
    });
  }

  void run_column_major(Launch& launch) const {
    constexpr int64_t kStepChannels = 64, kRoundFloats = 4 << 20;
    const int64_t blocks = ceil_div(tiles_, kMostBlockTiles), size = ceil_div(tiles_, blocks);
    const int64_t patch_floats = size * padded_channels_, depth = shape_.in_channels;
    const int64_t round = std::clamp<int64_t>(kRoundFloats / Points::size_for(patch_floats), 1, blocks);
    float* const all_patches = launch.take<float>(round, Points::size_for(patch_floats));
    const int64_t tasks = std::min(round * columns_, Scratch::kMostTasks);
    Scratch scratch(launch, tasks,
                    Points::size_for(kStepChannels * kColumnWidth) + Points::size_for(size * kColumnWidth));
    if (launch.sizing()) return;
    for (int64_t first = 0; first < tiles_; first += round * size) {
      const int64_t tiles = std::min(round * size, tiles_ - first), items = ceil_div(tiles, size) * columns_;
      auto block = [&](int64_t index) { return Range{first + index * size, std::min(size, tiles - index * size)}; };
      auto patches = [&](int64_t index) {
        return Points(all_patches + index * Points::size_for(patch_floats), patch_floats);
      };
      for_each_in_parallel(tiles, kPoints * depth, launch, [&](int64_t tile) {
        transform_patch(block(tile / size), tile % size, patches(tile / size));
      });
      auto run_item = [&](int64_t index, int64_t column, float* memory) {
        const Points filters(memory, kStepChannels * kColumnWidth), sums(filters.end(), size * kColumnWidth);
        for (int64_t channel = 0; channel < depth; channel += kStepChannels) {
          const Range channels{channel, std::min(kStepChannels, depth - channel)};
          const bool is_last = channel + channels.count == depth;
          const Range next{is_last ? 0 : channel + kStepChannels, kStepChannels};
          transform_filters(column, channels, filters);
          for (int64_t point = 0; point < kPoints; ++point) {
            fetch_share_of_weights(column + is_last, next, point);
            multiply(point, patches(index), filters, sums, block(index).count, channels, vectors_of(column));
          }
        }
        finish(block(index), column, sums);
      };
      launch.parallel_for(tasks, [&](int64_t task) {
        scratch.lend([&](float* memory) {
          const int64_t end = part_begin(items, tasks, task + 1);
          for (int64_t i = part_begin(items, tasks, task); i < end; ++i) run_item(i / columns_, i % columns_, memory);
        });
      });
    }
  }

 private:
  static constexpr int64_t kMostBlockTiles = 72;

  struct Corner {
    int64_t sample, row, column;
  };
  using Patch = std::array<std::array<const float*, kPatchSide>, kPatchSide>;

  // The part of a tile that lies inside the result.
  struct Tile {
    int64_t first_pixel;
    int rows, pixels;
  };

  double work() const { return static_cast<double>(tiles_) * kPoints * shape_.in_channels * shape_.out_channels; }
  int vectors_of(int64_t column) const {
    return ceil_div(std::min(kColumnWidth, shape_.out_channels - column * kColumnWidth), kLanes);
  }

  Corner corner_of(int64_t tile) const {
    const int64_t across = ceil_div(shape_.out_width, kSide), down = ceil_div(shape_.out_height, kSide);
    return {tile / across / down, tile / across % down * kSide, tile % across * kSide};
  }

  const float* weights_of(int64_t out_channel, int64_t tap, int64_t in_channel) const {
    const int64_t depth = shape_.in_channels;
    return weights_ + panel_offset(out_channel, 9 * depth) + (tap * depth + in_channel) * kPanelLanes;
  }

  void fetch_share_of_weights(int64_t column, Range channels, int64_t point) const {
    constexpr int64_t kShares = kPoints / 9;
    const int64_t first = channels.first + point / 9 * channels.count / kShares;
    const int64_t count = std::min(channels.count / kShares, shape_.in_channels - first);
    const int64_t end = std::min(shape_.out_channels, (column + 1) * kColumnWidth);
    for (int64_t out_channel = column * kColumnWidth; out_channel < end; out_channel += kPanelLanes) {
      for (int64_t i = 0; i < count; ++i) __builtin_prefetch(weights_of(out_channel, point % 9, first + i), 0, 2);
    }
  }

  [[gnu::flatten, gnu::noinline]] void transform_filters(int64_t column, Range channels, Points target) const {
    const int vectors = vectors_of(column);
    const int64_t tap_pitch = shape_.in_channels * kPanelLanes;
    for (int64_t i = 0; i < channels.count; ++i) {
      for (int v = 0; v < vectors; ++v) {
        const float* taps = weights_of(column * kColumnWidth + v * kLanes, 0, channels.first + i);
        transforms::of_operand<3>([&](auto ky, auto kx) { return WholeStep{(ky() * 3 + kx()) * tap_pitch}.load(taps); },
                                  target.data + i * kColumnWidth + v * kLanes, target.pitch);
      }
    }
  }

  Patch patch_at(Corner corner) const {
    const int64_t channels = shape_.in_channels, top = corner.row - shape_.pad_top,
                  left = corner.column - shape_.pad_left;
    Patch pixels;
    for (int64_t row = top; row < top + kPatchSide; ++row) {
      for (int64_t column = left; column < left + kPatchSide; ++column) {
        const bool is_inside = row >= 0 && row < shape_.height && column >= 0 && column < shape_.width;
        pixels[row - top][column - left] =
            is_inside ? x_ + ((corner.sample * shape_.height + row) * shape_.width + column) * channels : zeros_;
      }
    }
    return pixels;
  }

  [[gnu::flatten, gnu::noinline]] void transform_patch(Range block, int64_t tile, Points target) const {
    const Patch pixels = patch_at(corner_of(block.first + tile));
    for_each_step(shape_.in_channels, [&](auto s) {
      transforms::of_operand<6>([&](auto row, auto column) { return s.load(pixels[row][column]); },
                                target.data + s.at * block.count + tile * kLanes, target.pitch);
    });
  }

  void multiply(int64_t point, Points patches, Points filters, Points sums, int64_t tiles, Range channels,
                int vectors) const {
    static constexpr auto kFunctions = group_functions(std::make_integer_sequence<int, kColumnVectors * kGroupTiles>{});
    const float* const first = patches[point] + channels.first * tiles;
    GroupProduct product{first, filters[point], sums[point],       first + patches.pitch,
                         tiles, channels.count, channels.first > 0};
    // Groups of nearly equal size, since one of very few tiles would wait on the latency of its sums.
    for (int groups = ceil_div(tiles, kGroupTiles), left = tiles; groups > 0; --groups) {
      const int count = left / groups;
      kFunctions[(vectors - 1) * kGroupTiles + count - 1](product);
      product.patches += count * kLanes, product.sums += count * kColumnWidth, product.ahead += count * channels.count;
      left -= count;
    }
  }

  Tile tile_at(Corner corner) const {
    return {(corner.sample * shape_.out_height + corner.row) * shape_.out_width + corner.column,
            static_cast<int>(std::min(kSide, shape_.out_height - corner.row)),
            static_cast<int>(std::min(kSide, shape_.out_width - corner.column))};
  }

  template <class Step>
  LIGHTOP_INLINE void store_row(Tile tile, int row, const transforms::Line<kSide>& line, Step channels) const {
    SumTile<kSide, 1> result;
    result.start(epilogue_, channels);
    unrolled<kSide>([&](auto p) { result.sums[p][0] += line[p]; });
    result.finish(epilogue_, channels, tile.first_pixel + row * shape_.out_width, tile.pixels);
  }

  [[gnu::flatten, gnu::noinline]] void finish(Range block, int64_t column, Points sums) const {
    const int64_t first_channel = column * kColumnWidth,
                  width = std::min(kColumnWidth, shape_.out_channels - first_channel);
    for (int64_t index = 0; index < block.count; ++index) {
      const Corner corner = corner_of(block.first + index);
      const Tile tile = tile_at(corner);
      Vec total{};
      for_each_step(width, [&](auto s) {
        auto channels = s;
        channels.at += first_channel;
        transforms::of_sums(sums.data + index * kColumnWidth + s.at, sums.pitch, [&](auto row, const auto& line) {
          if (row() >= tile.rows) return;
          total += (line[0] + line[1]) + (line[2] + line[3]);
          store_row(tile, row(), line, channels);
        });
      });
      if (!std::isfinite(sum_of_lanes(total))) sum_directly(corner, {first_channel, width});
      for (int row = 0; row < tile.rows; ++row) {
        epilogue_.second_pass(tile.first_pixel + row * shape_.out_width, tile.pixels, first_channel, width);
      }
    }
  }

  [[gnu::noinline]] void sum_directly(Corner corner, Range out_channels) const {
    const Patch pixels = patch_at(corner);
    const Tile tile = tile_at(corner);
    for_each_step(out_channels.count, [&](auto channels) {
      channels.at += out_channels.first;
      for (int row = 0; row < tile.rows; ++row) {
        transforms::Line<kSide> line{};
        for (int tap = 0; tap < 9; ++tap) {
          for (int64_t i = 0; i < shape_.in_channels; ++i) {
            const Vec weights = WholeStep{0}.load(weights_of(channels.at, tap, i));
            unrolled<kSide>([&](auto p) { line[p] += pixels[row + tap / 3][p() + tap % 3][i] * weights; });
          }
        }
        store_row(tile, row, line, channels);
      }
    });
  }

  const ConvShape& shape_;
  const float *weights_, *x_;
  float* zeros_;
  Epilogue epilogue_;
  int64_t tiles_, columns_, padded_channels_;
};

}  // namespace

bool winograd_pays(const ConvShape& shape) {
  // In multiply-adds for each pair of channels.
  constexpr double kTileCost = 45, kFilterCost = 200;
  constexpr int64_t kLeastChannels = 16;
  return shape.kernel_h == 3 && shape.kernel_w == 3 && shape.stride_h == 1 && shape.stride_w == 1 &&
         shape.dilation_h == 1 && shape.dilation_w == 1 && shape.groups == 1 && shape.in_channels >= kLeastChannels &&
         !dot_products_can_run(shape) && kTileCost * tile_count(shape) + kFilterCost < 9.0 * shape.out_pixels();
}

void winograd(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  const Winograd kernel(args, shape, launch);
  kernel.prefers_tile_major() ? kernel.run_tile_major(launch) : kernel.run_column_major(launch);
}

}  // namespace lightop::conv::LIGHTOP_ISA
