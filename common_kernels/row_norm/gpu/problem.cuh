// A row norm as its GPU kernels see it, and the two kinds of kernel that can run it.
#pragma once

#include "gpu/column_sums.cuh"
#include "gpu/row_plan.h"
#include "row_norm/problem.h"
#include "runtime/dropout.h"

namespace lightop::row_norm::gpu {

using namespace lightop::gpu;

struct RowNormForward {
  int64_t rows, width;
  Scaling scaling;
  float eps;
  bool centered;
  float weight_offset;
  Matrix x, residual, y, sum;
  Vector input_bias, weight, bias;
  float* stats;
  Masks masks;
};

struct RowNormBackward {
  int64_t rows, width;
  Scaling scaling;
  bool centered;
  bool saved_before_dropout;  // `saved` is x, not the sum
  Matrix saved, stats, grad_y, grad_sum, grad_x, grad_residual;
  Vector weight;
  ColumnSum grad_input_bias, grad_weight, grad_bias;
  Masks masks;
  float weight_offset;
};

// Only RMS norms have an offset.
template <bool kIsCentered = false, class Problem, int kSize>
LIGHTOP_DEVICE Chunk<kSize> offset_weight(const Problem& p, Chunk<kSize> weight) {
  if (!kIsCentered) add(weight, filled<kSize>(p.weight_offset));
  return weight;
}

// Resident kernels keep a row in registers, and so move every byte once.

// The last fits in registers only beside two parameters and no sums: in the forward kernel, without a residual.
constexpr RowShare kUniformShares[] = {{16, 8, 512}, {24, 8, 384}, {32, 8, 512}};
// HIP builds only the first, since its 64 KB of shared memory leaves the others little room.
constexpr int uniform_share_count(bool is_light) { return kIsHip ? 1 : is_light ? 3 : 2; }

template <Dtype kDtype>
void enqueue_resident(const RowNormForward& problem, const RowPlan& plan, const Launch& launch);
template <Dtype kDtype>
void enqueue_resident(const RowNormBackward& problem, const RowPlan& plan, const Launch& launch);

// Streaming kernels read the row twice, and so take any width and alignment.

int64_t streaming_scratch_floats(int64_t rows, int64_t width);
int streaming_partial_rows(int64_t rows, int64_t width, const DeviceInfo& device);
void enqueue_streaming(const RowNormForward& problem, float* scratch, const Launch& launch);
void enqueue_streaming(const RowNormBackward& problem, float* scratch, const Launch& launch);

}  // namespace lightop::row_norm::gpu
