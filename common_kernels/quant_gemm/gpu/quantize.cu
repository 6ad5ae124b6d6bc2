// Per-token quantisation. A block finds a row's largest magnitude, and then writes its int8 or FP8 values.
#include "generated/quantize_args.h"
#include "quant_gemm/gpu/quantized_rows.cuh"

namespace lightop::quant_gemm::gpu {
namespace {

template <class Codes>
__global__ void __launch_bounds__(kMaxReducedThreads)
    quantize_rows(const __grid_constant__ StridedRows x, const __grid_constant__ QuantizedRows results) {
  for_each_block_task(results.rows, [&](int64_t row) {
    const SourceRow source{x.address(row, 0), x.dtype, results.width, x.column_stride, nullptr};
    results.store<Codes>(row, [&](int64_t first) { return source.floats(first); });
  });
}

}  // namespace

void quantize(const QuantizeArgs& args, Launch& launch) {
  const QuantizedRows results(args);
  if (launch.sizing() || results.rows == 0) return;
  results.with_codes([&](auto codes) {
    enqueue<quantize_rows<decltype(codes)>>(
        row_grid(results.rows, results.width, runs_for_each_thread(results.rows, launch)), launch, StridedRows(args.x),
        results);
  });
}

}  // namespace lightop::quant_gemm::gpu
