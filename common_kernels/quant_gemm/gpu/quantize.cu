// Per-token quantisation. A block finds a row's largest magnitude, and then writes its int8 values.
#include "generated/quantize_args.h"
#include "quant_gemm/gpu/source_row.cuh"

namespace lightop::quant_gemm::gpu {
namespace {

__global__ void __launch_bounds__(kMaxReducedThreads)
    quantize_rows(const __grid_constant__ StridedRows x, int64_t rows, int64_t width, char* quantized, float* scales) {
  for_each_block_task(rows, [&](int64_t row) {
    const SourceRow source{x.address(row, 0), x.dtype, width, x.column_stride, nullptr};
    const float scale = quantize_row<Int8Codes>(
        width, [&](int64_t first) { return source.floats(first); },
        [&](int64_t first, const ByteRun& run) {
          store_byte_run(quantized + row * width + first, width - first, run);
        });
    if (threadIdx.x == 0) scales[row] = scale;
  });
}

}  // namespace

void quantize(const QuantizeArgs& args, Launch& launch) {
  const int64_t rows = args.x.rows(), width = args.x.width();
  if (launch.sizing() || rows == 0) return;
  enqueue<quantize_rows>(row_grid(rows, width), launch, StridedRows(args.x), rows, width, args.quantized.data(),
                         args.scale.data<float>());
}

}  // namespace lightop::quant_gemm::gpu
