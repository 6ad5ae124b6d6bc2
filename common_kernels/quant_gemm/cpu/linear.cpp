// A linear layer with packed weights on the CPU: the product of batch.h with a single expert.
#include "generated/quantized_linear_args.h"
#include "quant_gemm/cpu/packed_product.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

void quantized_linear(const QuantizedLinearArgs& args, Launch& launch) {
  if (args.y.elements() == 0) return;
  const Experts weights = Experts::of(args);
  const int64_t rows = args.y.rows();
  const Dtype dtype = args.a ? args.a.dtype() : weights.row_dtype(args.x.dtype(), args.activation_bits);
  PackedProduct product(weights, dtype, rows, launch);
  const FloatParameter bias(args.bias, args.bias ? weights.out_channels : 0, 0, launch);
  if (launch.sizing()) return;

  const StridedRows x(args.x), a(args.a), scales(args.scale_a);
  for_each_batch(&rows, 1, [&](const Batch& batch) {
    for_each_in_parallel(batch.rows, weights.in_channels, launch, [&](int64_t row) {
      const int64_t source = batch.first + row;
      if (x) return product.store_float_row(batch, row, x, source);
      const int8_t* const codes = args.a.data<int8_t>() + a.row_offset(source);
      product.store_quantized_row(batch, row, codes, a.column_stride, element_of(scales, source));
    });
    product.run(
        batch, launch, args.y.data(), args.y.dtype(), [&](int64_t row) { return batch.first + row; },
        args.bias ? bias.at({}) : nullptr);
  });
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
