// LoRA's products at any dtype, rank and alignment, in float32 and slowly.
#pragma once

#include "gpu/matrix.cuh"
#include "lora/problem.h"

namespace lightop::lora::gpu {

// result[i, j] = scale * sum of left[i, k] * right[j, k] + addend[i, j]. Nothing is done for an absent result.
struct PlainProduct {
  Strided result, left, right;
  int64_t rows, columns, depth;
  float scale = 1;
  Strided addend = {};
};

// Which part of a product has the shape of x, and so takes its mask.
enum class Masked { kLeft, kResult, kTransposedRight };

inline Strided strided(const lightop::gpu::Matrix& matrix) {
  return {matrix.data, matrix.row_bytes / float_bytes(matrix.dtype), 1, matrix.dtype};
}

void enqueue_plain_product(const PlainProduct& product, const Launch& launch, const Mask& mask = {},
                           Masked masked = Masked::kLeft);

}  // namespace lightop::lora::gpu
