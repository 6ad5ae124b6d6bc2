// A linear layer with packed weights: the product with one expert, and a bias.
//
// 16-bit rows that meet 4-bit weights are multiplied where they lie, in one launch. Rows that must be quantised,
// reordered, split into terms or aligned take the gather first, as all do without tensor cores.
#include "generated/quantized_linear_args.h"
#include "quant_gemm/gpu/packed_product.h"

namespace lightop::quant_gemm::gpu {

void quantized_linear(const QuantizedLinearArgs& args, Launch& launch) {
  if (args.y.elements() == 0) return;
  const Experts weights = Experts::of(args);
  const StridedRows x(args.x);
  const Dtype dtype = weights.row_dtype(x.dtype, args.activation_bits);
  const int64_t rows = args.x.rows(), row_bytes = weights.in_channels * float_bytes(x.dtype);
  const int64_t pitch = rows > 1 ? x.row_offset.spacing() * float_bytes(x.dtype) : round_up(row_bytes, 16);
  const bool suits_tensor_cores = kHasTensorCores && (dtype == LIGHTOP_FLOAT16 || dtype == LIGHTOP_BFLOAT16) &&
                                  !weights.order && x.column_stride == 1 && x.row_offset.evenly_spaced() &&
                                  pitch >= row_bytes && pitch % 16 == 0;
  if (!suits_tensor_cores) {
    const GatheredProduct gathered(weights, dtype, rows, dense_matrix(args.y), launch, Vector(args.bias));
    if (!launch.sizing()) gathered.enqueue({Routing(rows), x}, choose_tiling({gathered.product()}, launch), launch);
    return;
  }
  Product p = packed_product(weights, dtype, rows, dense_matrix(args.y), launch);
  if (launch.sizing()) return;
  p.rows = {x.data, pitch}, p.row_bytes = row_bytes, p.has_callers_order = true, p.bias = Vector(args.bias);
  const Tiling tiling = choose_tiling({&p}, launch);
  p.bands = ceil_div(p.row_count, tiling.rows);
  enqueue_product(p, tiling, launch);
}

}  // namespace lightop::quant_gemm::gpu
