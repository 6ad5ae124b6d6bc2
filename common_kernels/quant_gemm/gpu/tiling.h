// How a product is cut into tiles. sm80/tactics.cu chooses the tiling and launches its kernel, or else hip/tactics.cu.
#pragma once

#include "gpu/launch.cuh"
#include "quant_gemm/gpu/product.cuh"
#include "runtime/tuning.h"

namespace lightop::quant_gemm::gpu {

// Rows, channels, tiles and the bytes of a row are counted in 32 bits.
inline void require_product_extents(std::initializer_list<int64_t> extents) {
  constexpr int64_t kMostExtent = (int64_t{1} << 31) - (1 << 20);
  if (std::max(extents) > kMostExtent)
    fail(LIGHTOP_UNSUPPORTED, "on CUDA, an operand has too many rows, or too long a row");
}

// Only a kernel with such bands, and without wgmma, can sum past kMostExactDepth.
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

// Which of the tactics to run, given their names with the best first. Nothing tunes these, but the tests try each.
inline size_t tactic_on_trial(const std::vector<const char*>& names, const Product& p, const Launch& launch) {
  const tuning::Fields fields = {{"rows", p.row_count}, {"channels", p.channels}, {"steps", p.steps}};
  return tuning::choose("quant_gemm", row_dtype(p.form), fields, launch.context(), names);
}

inline int expert_count(const Product& p) { return p.weight_rows / p.expert_channels; }

// One tiling serves all the products of a call, which have the same rows and experts.
Tiling choose_tiling(std::initializer_list<const Product*> products, const Launch& launch);

void enqueue_product(const Product& product, Tiling tiling, const Launch& launch);

// Of one expert, with its rows where they lie.
inline void enqueue_dense_product(Product p, const Launch& launch) {
  const Tiling tiling = choose_tiling({&p}, launch);
  p.bands = ceil_div(p.row_count, tiling.rows);
  enqueue_product(p, tiling, launch);
}

template <class Body>
void with_form(Form form, Body body) {
  with_constant<Form::kW8A8, Form::kW4A8, Form::kW4A8Grouped, Form::kW4Float16, Form::kW4Bfloat16, Form::kFp8,
                Form::kFloat16, Form::kBfloat16>(form, body);
}

}  // namespace lightop::quant_gemm::gpu
