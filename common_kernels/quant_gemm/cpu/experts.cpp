// The GEMM over a mixture of experts on the CPU, and the SwiGLU block made of two.
//
// Slots are sorted by expert, and go through the product of batch.h. The block takes each batch through both its GEMMs,
// so the wide rows between them exist for one batch only. Every slot's result is kept until the end, since a token's
// must be added in their own order, not their experts'.
#include "quant_gemm/cpu/sorted_slots.h"
#include "runtime/view.h"
#include "simd/math.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

const Form& form_of(const Experts& experts, bool has_int8_rows) {
  return experts.bits == 8 ? kW8A8 : has_int8_rows ? kW4A8 : kW4A16;
}

// Each row is stored with a factor, which its sums are multiplied by.
class ExpertsProduct {
 public:
  ExpertsProduct(const Experts& experts, bool has_int8_rows, int64_t slots, Launch& launch)
      : experts_(experts),
        product_(form_of(experts, has_int8_rows), slots, experts.out_channels, experts.in_channels, launch) {
    experts.require_dense();
  }

  template <class Value>
  void store_row(const Batch& batch, int row, const Value* values, int64_t stride, float factor) {
    const int32_t* order = experts_.order.data<int32_t>();
    product_.store_row(batch, row, values, stride,
                       order ? order + batch.block_of(row).expert * experts_.order.size(1) : nullptr);
    factors_[row] = factor;
  }

  // Writes each of the batch's rows to the row target_of(row) of `y`.
  template <class TargetOf>
  void run(const Batch& batch, const Launch& launch, char* y, Dtype dtype, TargetOf target_of) const {
    const StridedRows elements(y, dtype);
    product_.run(
        batch, launch, [&](int64_t expert) { return matrix_of(expert); },
        [&](const Tile& tile, float* sums) {
          for (int channel = 0; channel < kSlabChannels; ++channel) sums[channel] *= factors_[tile.row];
          write(elements, {0, target_of(tile.row) * experts_.out_channels + tile.column, tile.count}, sums);
        });
  }

 private:
  Matrix matrix_of(int64_t expert) const {
    const int64_t channels = experts_.weight.size(1), row_bytes = experts_.weight.size(2);
    return {experts_.weight.data<int8_t>() + expert * channels * row_bytes,
            channels,
            experts_.steps() * kStepDepth,
            row_bytes,
            1,
            &experts_,
            experts_.scales.data<uint8_t>() + expert * experts_.slabs() * experts_.groups() * experts_.record_bytes()};
  }

  Experts experts_;
  BatchProduct product_;
  float factors_[kBatchRows];
};

// A row of scratch memory for each of a batch's.
template <class Value>
class BatchRows {
 public:
  BatchRows(int64_t slots, int64_t width, Launch& launch)
      : values_(launch.take<Value>(std::min(slots, kBatchRows), width)), width_(width) {}

  Value* operator[](int64_t row) const { return values_ + row * width_; }

 private:
  Value* values_;
  int64_t width_;
};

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
  ExpertsProduct product(experts, static_cast<bool>(args.a), count, launch);
  const SortedSlots sorted(args.topk_ids, experts.count(), launch);
  const BatchRows<float> widened(count, args.a ? 0 : depth, launch);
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
        product.store_row(batch, row, read(rows, {source, 0, depth}, widened[row]), 1, weight);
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
  const bool quantizes = args.activation_bits == 8;
  const Dtype dtype = args.x.dtype();
  ExpertsProduct first(Experts::first_of(args), quantizes, count, launch);
  ExpertsProduct second(Experts::second_of(args), quantizes, count, launch);
  const SortedSlots sorted(args.topk_ids, args.w1_weight.size(0), launch);
  const BatchRows<float> widened(count, quantizes ? 0 : hidden, launch), halves(count, 2 * inner, launch);
  const BatchRows<int8_t> quanta(count, quantizes ? std::max(hidden, inner) : 0, launch);
  char* results = launch.take<char>(count, hidden, float_bytes(dtype));
  if (launch.sizing()) return;

  const StridedRows x(args.x), topk_weights(args.topk_weights);
  sorted.for_each_batch([&](const Batch& batch, const int64_t* slots) {
    for_each_in_parallel(batch.rows, hidden, launch, [&](int64_t row) {
      const int64_t token = sorted.token_of(slots[row]);
      if (quantizes) {
        first.store_row(batch, row, quanta[row], 1, quantize_row(x, token, hidden, quanta[row]));
      } else {
        first.store_row(batch, row, read(x, {token, 0, hidden}, widened[row]), 1, 1);
      }
    });
    first.run(batch, launch, reinterpret_cast<char*>(halves[0]), LIGHTOP_FLOAT32, [](int64_t row) { return row; });
    for_each_in_parallel(batch.rows, 2 * inner, launch, [&](int64_t row) {
      const float weight = sorted.weight_of(topk_weights, slots[row]);
      swiglu_in_place(halves[row], inner, dtype);
      if (quantizes) {
        const StridedRows gated(reinterpret_cast<char*>(halves[row]), LIGHTOP_FLOAT32);
        second.store_row(batch, row, quanta[row], 1, quantize_row(gated, 0, inner, quanta[row]) * weight);
      } else {
        round_to(dtype, halves[row], inner);
        second.store_row(batch, row, halves[row], 1, weight);
      }
    });
    second.run(batch, launch, results, dtype, [=](int64_t row) { return slots[row]; });
  });
  add_slots(sorted, args.topk_ids.size(1), StridedRows(results, dtype), args.y, launch);
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
