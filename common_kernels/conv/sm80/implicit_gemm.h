// A dense convolution is the product of a [pixels, taps * channels] matrix and the filter's rows. The first is never
// made: kernels gather its tiles from the image, with zeros for the padding. Sums are float32.
#pragma once

#include "conv/gpu/problem.cuh"
#include "gpu/sm90/support.h"
#include "runtime/short_divisor.h"

namespace lightop::conv::gpu {

// A stage of a pipeline is a tile's pixels and then its filters, each a swizzled row of kTileDepth elements.
constexpr int kTileDepth = kTileRowBytes / 2;

struct ImplicitGemm : DenseConv {
  ImplicitGemm(const ConvArgs& args, const ConvShape& shape, Launch& launch);

  // Where a pixel's window begins in the image.
  struct Window {
    int sample, top, left;
  };
  LIGHTOP_DEVICE Window window_of(uint32_t pixel) const {
    const uint32_t line = by_out_width.quotient(pixel), sample = by_out_height.quotient(line);
    const int row = line - sample * out_height, column = pixel - line * out_width;
    return {static_cast<int>(sample), row * stride_h - pad_top, column * stride_w - pad_left};
  }

  // Tiles that share their pixels are neighbours, so that the image is read from memory once.
  struct Corner {
    int pixel, filter;
  };
  template <int kRows, int kColumns>
  LIGHTOP_DEVICE Corner corner_of(uint32_t tile) const {
    const int band = column_tiles.quotient(tile);
    return {band * kRows, static_cast<int>(tile - band * column_tiles.value) * kColumns};
  }

  LIGHTOP_DEVICE int64_t byte_offset(int pixel, int channel) const {
    return 2 * (wide_product(pixel, out_channels) + channel);
  }

  const char* filter;  // [out_channels, depth]
  int samples, pixels, depth;
  int kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w;
  ShortDivisor by_out_height, by_out_width, by_in_channels, by_kernel_w;
  ShortDivisor column_tiles;
  int tiles;
};

// Rows are pixels and columns are filters.
struct TileShape {
  int rows, columns;
  bool by_warpgroups;  // with Hopper's wgmma and TMA, instead of mma.sync and cp.async
};

// For how many a multiprocessor has registers.
constexpr int warpgroup_blocks(TileShape tile) { return tile.rows == 64 ? 3 : tile.columns == 64 ? 2 : 1; }

template <Dtype kDtype>
void enqueue_warp_tiles(const ImplicitGemm& problem, TileShape tile, const Launch& launch);
template <Dtype kDtype>
void enqueue_warpgroup_tiles(const ImplicitGemm& problem, TileShape tile, const Launch& launch);

}  // namespace lightop::conv::gpu
