// A linear layer with packed weights: the product with one expert, and a bias.
//
// 16-bit rows that meet 4-bit weights are multiplied where they lie, in one launch. Rows that must be quantised,
// reordered, split into terms or aligned take the gather first, as all do without tensor cores. Rows that come
// quantised are multiplied where they lie too, if they are aligned, whole steps in the form that the gather would
// leave.
#include "generated/quantized_linear_args.h"
#include "quant_gemm/gpu/few_rows.h"
#include "quant_gemm/gpu/packed_product.h"

namespace lightop::quant_gemm::gpu {
namespace {

void multiply_quantized_rows(const QuantizedLinearArgs& args, const Experts& weights, Launch& launch) {
  const int64_t rows = args.a.rows(), depth = weights.in_channels;
  const AsMatrix scales(args.scale_a, launch);
  const Matrix& column = scales.matrix();
  const int64_t scale_stride = column.row_bytes / float_bytes(column.dtype);
  // Sizing cannot know whether the rows are aligned, so it allows for the gather.
  const GatheredProduct gathered(weights, args.a.dtype(), rows, dense_matrix(args.y), launch, Vector(args.bias));
  if (launch.sizing()) return;
  scales.prepare(launch);
  if (args.a.is_dense() && is_aligned(args.a.data(), 16) && depth % kStepDepth == 0 && !weights.order) {
    Product p = *gathered.product();
    p.rows = {args.a.data(), depth}, p.row_scales = {column.data, scale_stride, column.dtype};
    return enqueue_dense_product(p, launch);
  }
  Gather gather{Routing(rows), StridedRows(args.a)};
  gather.source.dtype = LIGHTOP_INT8;  // which it copies as they are
  gather.source_scales = SlotValues(args.scale_a, scale_stride, 0);
  gather.source_scales.data = column.data;
  gathered.enqueue(gather, choose_tiling({gathered.product()}, launch), launch);
}

}  // namespace

void quantized_linear(const QuantizedLinearArgs& args, Launch& launch) {
  if (args.y.elements() == 0) return;
  const Experts weights = Experts::of(args);
  if (args.a) return multiply_quantized_rows(args, weights, launch);
  const StridedRows x(args.x);
  const Dtype dtype = weights.row_dtype(x.dtype, args.activation_bits);
  const int64_t rows = args.x.rows(), row_bytes = weights.in_channels * float_bytes(x.dtype);
  if (FewRows::suit(weights, dtype, rows)) {
    FewRows few{packed_product(weights, dtype, rows, dense_matrix(args.y), launch), x,
                static_cast<int>(weights.in_channels), Routing(rows)};
    few.product.bias = Vector(args.bias);
    return launch.sizing() ? void() : few.enqueue(launch);
  }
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
  p.may_round_weights = weights.scale_dtype == dtype && rounds_weights(p.form, p.row_count);
  enqueue_dense_product(p, launch);
}

}  // namespace lightop::quant_gemm::gpu
