// y = (a @ b) * scale_b * scale_a + bias on the CPU, for int8 a and b of any strides. It is the product of batch.h with
// a single expert. b is never copied whole, since at few rows that would cost more than the product.
#include "generated/dense_gemm_args.h"
#include "quant_gemm/cpu/batch.h"
#include "runtime/view.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

void dense_gemm(const DenseGemmArgs& args, Launch& launch) {
  if (args.y.elements() == 0) return;
  const int64_t tokens = args.a.size(0), depth = args.a.size(1), channels = args.b.size(1);
  const View scale_a = View(args.scale_a).broadcast_to(args.y), scale_b = View(args.scale_b).broadcast_to(args.y);
  const FloatParameter channel_scales(scale_b.tensor(), channels, 1, launch), bias(args.bias, channels, 0, launch);
  const BatchProduct product(integer_form(8, launch), tokens, channels, depth, launch);
  if (launch.sizing()) return;

  const StridedRows token_scales(scale_a.tensor()), y(args.y);
  const Matrix matrix{args.b.data<int8_t>(), channels, depth, args.b.stride(1), args.b.stride(0)};
  for_each_batch(&tokens, 1, [&](const Batch& batch) {
    float factors[kBatchRows];
    for_each_in_parallel(batch.rows, depth, launch, [&](int64_t row) {
      const int64_t token = batch.first + row;
      factors[row] = element_of(token_scales, token);
      if (depth == 0) return;
      product.store_row(batch, row, args.a.data<int8_t>() + token * args.a.stride(0), args.a.stride(1), nullptr);
    });
    const auto finish = [&](const Tile& tile, float* sums) {
      for_each_step(tile.count, [&](auto s) {
        const Vec scaled = s.whole().load(sums) * s.load(channel_scales.at(tile)) * factors[tile.row];
        s.whole().store(sums, scaled + s.load(bias.at(tile)));
      });
      write(y, {batch.first + tile.row, tile.column, tile.count}, sums);
    };
    product.run(batch, launch, [&](int64_t) { return matrix; }, finish);
  });
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
