// A dense convolution as a matrix product, and the tiles that it can be cut into.
#pragma once

#include "conv/dense/short_divisor.h"
#include "conv/problem.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LIGHTOP_HAS_WARPGROUPS 1
#else
#define LIGHTOP_HAS_WARPGROUPS 0
#endif

namespace lightop::gpu {

// Of each step along taps * channels: one 128-byte row of a swizzled tile.
constexpr int kTileDepth = 64;
constexpr int kSwizzleBytes = 1024;  // after which the pattern repeats

struct ImplicitGemm : DenseConv {
  ImplicitGemm(const ConvArgs& args, const ConvShape& shape, Launch& launch);

  const char* filter;  // [out_channels, depth]
  int pixels, depth, steps;
  int kernel_w, stride_h, stride_w, dilation_h, dilation_w;
  int through_l1;
  ShortDivisor by_out_height, by_out_width, by_in_channels, by_kernel_w, column_tiles;
};

// Rows are pixels and columns are filters.
struct TileShape {
  int rows, columns;
  bool by_warpgroups;  // with Hopper's wgmma, instead of mma.sync
};

template <Dtype kDtype>
void enqueue_implicit_gemm(const ImplicitGemm& problem, TileShape tile, const Launch& launch);

}  // namespace lightop::gpu
