// Products with packed weights, as the host describes them.
#pragma once

#include "quant_gemm/gpu/gather.cuh"
#include "quant_gemm/gpu/tiling.h"

namespace lightop::quant_gemm::gpu {

void require_readable(const Experts& experts, const Launch& launch);

// All but where its rows are. `dtype` is that of Gather.
Product packed_product(const Experts& experts, Dtype dtype, int64_t rows, Matrix y, const Launch& launch);

// One whose rows are in the workspace, which it takes.
class GatheredProduct {
 public:
  GatheredProduct(const Experts& experts, Dtype dtype, int64_t slots, Matrix y, Launch& launch, Vector bias = {});

  const Product* product() const { return &product_; }
  // `gather` comes with its routing, source and scales.
  void enqueue(Gather gather, Tiling tiling, const Launch& launch) const;

 private:
  Experts experts_;
  Dtype dtype_;
  Product product_;
  char* rows_;
};

}  // namespace lightop::quant_gemm::gpu
