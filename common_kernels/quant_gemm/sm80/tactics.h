// The kernels for NVIDIA's tensor cores, and the tilings that each has.
#pragma once

#include "quant_gemm/gpu/tiling.h"

namespace lightop::quant_gemm::gpu {

// Only such bands are split over a cluster: their sums travel through shared memory.
constexpr int kMostSplitRows = 128;

// Wider bands would run out of registers. A gradient has many rows, so its forms need no narrow ones.
constexpr bool has_kernel(Form form, Tiling tiling) {
  if (form == Form::kFloat16 || form == Form::kBfloat16) {
    if (tiling.rows < 128) return false;
  }
  return tiling.rows <= (tiling.by_warpgroups ? 256 : scales_groups(form) ? 64 : 128);
}

// For how many blocks of the wgmma kernel a multiprocessor has registers.
constexpr int warpgroup_blocks(Form form, int rows) { return rows <= (scales_groups(form) ? 32 : 64) ? 2 : 1; }

template <Form kForm>
void enqueue_warpgroup_tiles(const Product& product, int rows, int splits, const Launch& launch);
void enqueue_warp_tiles(const Product& product, int rows, const Launch& launch);

}  // namespace lightop::quant_gemm::gpu
