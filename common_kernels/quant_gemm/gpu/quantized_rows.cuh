// The outputs of an op that quantises per token: int8 or FP8 rows, and a scale for each.
#pragma once

#include "quant_gemm/gpu/source_row.cuh"

namespace lightop::quant_gemm::gpu {

struct QuantizedRows {
  template <class Args>
  explicit QuantizedRows(const Args& args)
      : rows(args.quantized.rows()),
        width(args.quantized.width()),
        codes(args.quantized.data()),
        scales(args.scale.template data<float>()),
        is_fp8(args.quantized.dtype() != LIGHTOP_INT8) {}

  // Calls body(Codes{}), for the kernel that is built on those. One for both would take far more registers.
  template <class Body>
  void with_codes(Body body) const {
    is_fp8 ? body(Fp8Codes{}) : body(Int8Codes{});
  }

  // The whole block calls it. `run_at` is as for quantize_row.
  template <class Codes, class RunAt>
  LIGHTOP_DEVICE void store(int64_t row, RunAt run_at) const {
    const float scale = quantize_row<Codes>(width, run_at, [&](int64_t first, const ByteRun& run) {
      store_byte_run(codes + row * width + first, width - first, run);
    });
    if (threadIdx.x == 0) scales[row] = scale;
  }

  int64_t rows, width;
  char* codes;
  float* scales;
  bool is_fp8;
};

}  // namespace lightop::quant_gemm::gpu
