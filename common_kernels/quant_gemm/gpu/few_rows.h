// Products of 4-bit weights with a few 16-bit rows, as in decoding. The rows are neither gathered nor sorted.
#pragma once

#include "quant_gemm/gpu/routing.cuh"
#include "runtime/gpu_features.h"

namespace lightop::quant_gemm::gpu {

struct FewRows {
  static constexpr int kMost = 4;  // from about twice as many, a tile is faster

  // With experts, each slot reads its own expert's weights, so few slots may be expected to share one.
  static bool suit(const Experts& experts, Dtype dtype, int64_t tokens, int64_t top_k = 0) {
    const bool are_few =
        top_k ? tokens * top_k <= std::min<int64_t>(std::max(top_k, experts.count() / 4), 1 << 15) : tokens <= kMost;
    return kHasTensorCores && are_few && (dtype == LIGHTOP_FLOAT16 || dtype == LIGHTOP_BFLOAT16) && !experts.order &&
           experts.steps() > 0;
  }

  void enqueue(const Launch& launch) const {
    if constexpr (kHasTensorCores) enqueue_on_tensor_cores(launch);
  }
  void enqueue_on_tensor_cores(const Launch& launch) const;

  Product product;  // without its rows
  StridedRows x;
  int width;
  Routing routing;
  bool is_by_slot = false;  // else a token's row serves all its choices
  // The result is silu(first half) * second half, of channels that are first rounded. Each half is whole slabs.
  bool is_gated = false;
  SlotValues topk_weights;  // which may be absent
};

}  // namespace lightop::quant_gemm::gpu
