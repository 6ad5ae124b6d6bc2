// How a product is cut into tiles, and which kernel takes them.
#pragma once

#include "gpu/launch.cuh"
#include "quant_gemm/sm80/product.cuh"

namespace lightop::quant_gemm::gpu {

// Rows, channels, tiles and the bytes of a row are counted in 32 bits.
inline void require_product_extents(std::initializer_list<int64_t> extents) {
  constexpr int64_t kMostExtent = (int64_t{1} << 31) - (1 << 20);
  if (std::max(extents) > kMostExtent)
    fail(LIGHTOP_UNSUPPORTED, "on CUDA, an operand has too many rows, or too long a row");
}

// Only the mma.sync kernel with such bands can sum past kMostExactDepth.
constexpr int kFewestBandRows = 16;

struct Tiling {
  int rows;            // of a band
  bool by_warpgroups;  // with Hopper's wgmma and TMA, instead of mma.sync and cp.async
};

// The most bands that rows can fill, however they are routed.
inline int64_t most_bands(int64_t rows, int64_t experts, int band_rows) {
  const int64_t active = std::min(rows, experts);
  return active == 0 ? 0 : active + (rows - active) / band_rows;
}

// One tiling serves all the products of a call, which have the same rows and experts.
Tiling choose_tiling(std::initializer_list<const Product*> products, const Launch& launch);

void enqueue_product(const Product& product, Tiling tiling, const Launch& launch);

// Only such bands are split over a cluster: their sums travel through shared memory.
constexpr int kMostSplitRows = 64;

// Wider bands would run out of registers. A gradient has many rows, so its forms need no narrow ones.
constexpr bool has_kernel(Form form, Tiling tiling) {
  if (form == Form::kFloat16 || form == Form::kBfloat16) {
    if (tiling.rows < 128) return false;
  }
  return tiling.rows <= (tiling.by_warpgroups ? 256 / row_planes(form) : scales_groups(form) ? 64 : 128);
}

// For how many blocks of the wgmma kernel a multiprocessor has registers.
constexpr int warpgroup_blocks(Form form, int rows) { return rows <= (scales_groups(form) ? 32 : 64) ? 2 : 1; }

template <Form kForm>
void enqueue_warpgroup_tiles(const Product& product, int rows, int splits, const Launch& launch);
void enqueue_warp_tiles(const Product& product, int rows, const Launch& launch);

template <class Body>
void with_form(Form form, Body body) {
  with_constant<Form::kW8A8, Form::kW4A8, Form::kW4A8Grouped, Form::kW4Float16, Form::kW4Bfloat16, Form::kFp8,
                Form::kFloat16, Form::kBfloat16>(form, body);
}

}  // namespace lightop::quant_gemm::gpu
