// The GEMM over a mixture of experts on the CPU, and the SwiGLU block made of two.
//
// Slots are sorted by expert, and go through the product of batch.h. The block takes each batch through both its GEMMs,
// so the wide rows between them exist for one batch only. Every slot's result is kept until the end, since a token's
// must be added in their own order, not their experts'.
#include "generated/moe_gemm_args.h"
#include "quant_gemm/cpu/packed_product.h"
#include "quant_gemm/cpu/sorted_slots.h"
#include "runtime/view.h"
#include "simd/math.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

// Leaves silu(gate) * up in the first half, having rounded both halves to `dtype`.
void swiglu_in_place(float* halves, int64_t width, Dtype dtype) {
  round_to(dtype, halves, 2 * width);
  for_each_step(width,
                [=](auto s) { s.store(halves, activated<Act::kSilu>(s.load(halves)).value * s.load(halves + width)); });
}

// Adds up each token's rows of `results`, which has one for each slot.
void add_slots(const SortedSlots& slots, int64_t top_k, const StridedRows& results, const Tensor& output,
               const Launch& launch) {
  const StridedRows y(output);
  const int64_t width = output.width();
  for_each_in_parallel(output.rows(), (top_k + 1) * width, launch, [&](int64_t token) {
    for_each_tile(token, width, [&](const Tile& tile) {
      TileBuffer total, buffer;
      std::fill_n(total.values, tile.count, 0.f);
      for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        if (slots.has_expert(slot)) {
          add_to(total.values, read(results, {0, slot * width + tile.column, tile.count}, buffer.values), tile.count);
        } else if (std::isnan(slots.filler(slot))) {
          std::fill_n(total.values, tile.count, NAN);
        }
      }
      write(y, tile, total.values);
    });
  });
}

}  // namespace

void moe_gemm(const MoeGemmArgs& args, Launch& launch) {
  const Experts experts = Experts::of(args);
  const Tensor input = args.a ? args.a : args.x;
  const int64_t count = args.topk_ids.elements(), depth = experts.in_channels;
  PackedProduct product(experts, experts.row_dtype(input.dtype(), 16), count, launch);
  const SortedSlots sorted(args.topk_ids, experts.count(), launch);
  if (launch.sizing()) return;

  const View scale_a = View(args.scale_a).broadcast_to(input);
  const StridedRows rows(input), scales(scale_a.tensor()), topk_weights(args.topk_weights), y(args.y);
  sorted.for_each_batch([&](const Batch& batch, const int64_t* slots) {
    for_each_in_parallel(batch.rows, depth, launch, [&](int64_t row) {
      const int64_t source = input.rank() == 2 ? sorted.token_of(slots[row]) : slots[row];
      const float weight = sorted.weight_of(topk_weights, slots[row]);
      if (args.a) {
        product.store_row(batch, row, args.a.data<int8_t>() + rows.row_offset(source), rows.column_stride,
                          element_of(scales, source) * weight);
      } else {
        product.store_float_row(batch, row, rows, source, weight);
      }
    });
    product.run(batch, launch, y.data, y.dtype, [=](int64_t row) { return slots[row]; });
  });
  for (int64_t slot = 0; slot < count; ++slot) {
    if (sorted.has_expert(slot)) continue;
    for_each_tile(slot, experts.out_channels, [&](const Tile& tile) {
      TileBuffer buffer;
      std::fill_n(buffer.values, tile.count, sorted.filler(slot));
      write(y, tile, buffer.values);
    });
  }
}

void fused_experts(const FusedExpertsArgs& args, Launch& launch) {
  const int64_t count = args.topk_ids.elements(), hidden = args.w1_in_channels, inner = args.w2_in_channels;
  const Experts w1 = Experts::first_of(args), w2 = Experts::second_of(args);
  const Dtype dtype = args.x.dtype(), row_dtype = w1.row_dtype(dtype, args.activation_bits);
  PackedProduct first(w1, row_dtype, count, launch), second(w2, row_dtype, count, launch);
  const SortedSlots sorted(args.topk_ids, args.w1_weight.size(0), launch);
  const BatchRows<float> halves(count, 2 * inner, launch);
  char* results = launch.take<char>(count, hidden, float_bytes(dtype));
  if (launch.sizing()) return;

  const StridedRows x(args.x), topk_weights(args.topk_weights);
  sorted.for_each_batch([&](const Batch& batch, const int64_t* slots) {
    for_each_in_parallel(batch.rows, hidden, launch,
                         [&](int64_t row) { first.store_float_row(batch, row, x, sorted.token_of(slots[row])); });
    first.run(batch, launch, reinterpret_cast<char*>(halves[0]), LIGHTOP_FLOAT32, [](int64_t row) { return row; });
    for_each_in_parallel(batch.rows, 2 * inner, launch, [&](int64_t row) {
      swiglu_in_place(halves[row], inner, dtype);
      if (row_dtype == dtype) round_to(dtype, halves[row], inner);
      const StridedRows gated(reinterpret_cast<char*>(halves[row]), LIGHTOP_FLOAT32);
      second.store_float_row(batch, row, gated, 0, sorted.weight_of(topk_weights, slots[row]));
    });
    second.run(batch, launch, results, dtype, [=](int64_t row) { return slots[row]; });
  });
  add_slots(sorted, args.topk_ids.size(1), StridedRows(results, dtype), args.y, launch);
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
