// Writes the rows of an experts' product: sorted by expert, padded to whole steps, and in the form that it multiplies.
#pragma once

#include "quant_gemm/gpu/routing.cuh"

namespace lightop::quant_gemm::gpu {

struct Gather {
  void enqueue_rows(const Launch& launch) const;

  Routing routing;
  StridedRows source;  // a row for each token, or for each slot
  bool is_by_slot;
  bool is_gated;  // see SourceRow::floats
  int width;
  const int* order;
  SlotValues source_scales, topk_weights;  // both may be absent

  Dtype dtype;  // int8 and FP8 quantise float rows, and float32 stands for its bfloat16 terms
  int positions;
  char* rows;
  int64_t pitch;
  float* row_scales;

  // If it is given, the rows of slots that have no expert are filled in.
  Matrix y;
  int channels;
};

}  // namespace lightop::quant_gemm::gpu
