// The kernels of a HIP build, which multiply with the four-way int8 dot product or in float32.
#pragma once

#include "quant_gemm/gpu/tiling.h"

namespace lightop::quant_gemm::gpu {

// For bands of kFewestBandRows.
void enqueue_streamed_slabs(const Product& product, const Launch& launch);

constexpr int kStagedRows = 64;
void enqueue_staged_tiles(const Product& product, const Launch& launch);

}  // namespace lightop::quant_gemm::gpu
