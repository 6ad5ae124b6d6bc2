// The CPU's inner kernels: a row's quantisation, and a block of rows times a slab of channels in each form.
#pragma once

#include "quant_gemm/format.h"
#include "runtime/launch.h"
#include "runtime/rows.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

// Returns the row's scale.
float quantize_row(const StridedRows& x, int64_t row, int64_t width, int8_t* target);
// The same to FP8, whose values it gives as float32.
float quantize_row_to_fp8(const StridedRows& x, int64_t row, int64_t width, float* target);
// Into the same row of an op's outputs, as int8 or FP8.
void store_quantized(const StridedRows& x, int64_t row, const Tensor& quantized, const Tensor& scales);

// The most rows that share one reading of a slab.
constexpr int kBlockRows = 96;

// One expert's weights, or the dense GEMM's.
struct Matrix {
  const int8_t* values;
  int64_t channels, depth;
  int64_t channel_stride, depth_stride;  // in bytes, though 4-bit values are in their own order within a slab
  const Experts* experts = nullptr;      // which says how to read the records
  const uint8_t* records = nullptr;
};

struct alignas(64) SlabSums {
  float rows[kBlockRows][kSlabChannels];
};

// A block's rows are stored as [steps, rows], each element being one row's step in whatever way suits the form.
struct Form {
  int64_t step_bytes;
  // From kStepDepth values, which are int8 or float32.
  void (*store_step)(const void* values, void* step);
  // The sums include the matrix's own scales, if it has records.
  void (*multiply)(const Matrix& matrix, int64_t slab, const void* block, int rows, SlabSums& sums);
};

extern const Form kW8A8, kW8A8Vnni, kW4A8, kW4A8Vnni, kW4A16, kFp8;

// For int8 rows and weights of so many bits. It uses VNNI if the processor has that, and the results are the same.
const Form& integer_form(int64_t bits, const Launch& launch);

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
