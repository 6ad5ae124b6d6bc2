// Describes a convolution's operands to Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>

#include "conv/sm80/implicit_gemm.h"

namespace lightop::conv::gpu {

// Both give swizzled rows of kTileDepth channels, with zeros for whatever is outside the tensor.
struct TensorMaps {
  TensorMaps(const ImplicitGemm& problem, TileShape tile);

  CUtensorMap image;   // one tap of consecutive windows
  CUtensorMap filter;  // by channel, tap and filter
};

// The engine has few bits for strides, padding and the reach of a window.
bool fits_tensor_maps(const ConvShape& shape);

}  // namespace lightop::conv::gpu
