// A linear layer with packed weights on the CPU: the product of batch.h with a single expert.
#include "generated/quantized_linear_args.h"
#include "quant_gemm/cpu/packed_product.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

void quantized_linear(const QuantizedLinearArgs& args, Launch& launch) {
  if (args.y.elements() == 0) return;
  const Experts weights = Experts::of(args);
  const int64_t rows = args.x.rows();
  PackedProduct product(weights, weights.row_dtype(args.x.dtype(), args.activation_bits), rows, launch);
  const FloatParameter bias(args.bias, args.bias ? weights.out_channels : 0, 0, launch);
  if (launch.sizing()) return;

  const StridedRows x(args.x);
  for_each_batch(&rows, 1, [&](const Batch& batch) {
    for_each_in_parallel(batch.rows, weights.in_channels, launch,
                         [&](int64_t row) { product.store_float_row(batch, row, x, batch.first + row); });
    product.run(
        batch, launch, args.y.data(), args.y.dtype(), [&](int64_t row) { return batch.first + row; },
        args.bias ? bias.at({}) : nullptr);
  });
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
