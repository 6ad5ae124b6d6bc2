// The product of batch.h with packed weights, which also converts float rows to what those want.
#pragma once

#include "quant_gemm/cpu/batch.h"
#include "quant_gemm/cpu/slab.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

// A row of scratch memory for each of a batch's.
template <class Value>
class BatchRows {
 public:
  BatchRows(int64_t all_rows, int64_t width, Launch& launch)
      : values_(launch.take<Value>(std::min(all_rows, kBatchRows), width)), width_(width) {}

  Value* operator[](int64_t row) const { return values_ + row * width_; }

 private:
  Value* values_;
  int64_t width_;
};

inline Matrix matrix_of(const Experts& experts, int64_t expert) {
  const int64_t channels = experts.weight.size(1), row_bytes = experts.weight.size(2);
  return {experts.weight.data<int8_t>() + expert * channels * row_bytes,
          channels,
          experts.steps() * kStepDepth,
          row_bytes,
          1,
          &experts,
          experts.scales.data<uint8_t>() + expert * experts.slabs() * experts.groups() * experts.record_bytes()};
}

// Each row is stored with a factor, which its sums are multiplied by.
class PackedProduct {
 public:
  // `dtype` is what the rows are multiplied as.
  PackedProduct(const Experts& experts, Dtype dtype, int64_t all_rows, Launch& launch)
      : experts_(experts),
        dtype_(dtype),
        product_(form(launch), all_rows, experts.out_channels, experts.in_channels, launch),
        quanta_(all_rows, dtype == LIGHTOP_INT8 ? experts.in_channels : 0, launch),
        floats_(all_rows, dtype == LIGHTOP_INT8 ? 0 : experts.in_channels, launch) {
    experts.require_dense();
  }

  // Of values that need no converting.
  template <class Value>
  void store_row(const Batch& batch, int row, const Value* values, int64_t stride, float factor) {
    const int32_t* order = experts_.order.data<int32_t>();
    product_.store_row(batch, row, values, stride,
                       order ? order + batch.block_of(row).expert * experts_.order.size(1) : nullptr);
    factors_[row] = factor;
  }

  // Of int8 values, or of the bytes of FP8 ones for such weights.
  void store_quantized_row(const Batch& batch, int row, const int8_t* codes, int64_t stride, float factor) {
    if (!experts_.is_fp8) return store_row(batch, row, codes, stride, factor);
    float* const values = floats_[row];
    for (int64_t column = 0; column < experts_.in_channels; ++column) {
      const uint32_t word = codes[column * stride];
      std::memcpy(values + column, &word, sizeof(word));
    }
    for_each_step(experts_.in_channels, [=](auto s) { s.store(values, fp8_values((Words)s.load(values))); });
    store_row(batch, row, values, 1, factor);
  }

  void store_float_row(const Batch& batch, int row, const StridedRows& x, int64_t source, float factor = 1) {
    const int64_t depth = experts_.in_channels;
    if (dtype_ == LIGHTOP_INT8) {
      store_row(batch, row, quanta_[row], 1, quantize_row(x, source, depth, quanta_[row]) * factor);
    } else if (experts_.is_fp8) {
      store_row(batch, row, floats_[row], 1, quantize_row_to_fp8(x, source, depth, floats_[row]) * factor);
    } else {
      store_row(batch, row, read(x, {source, 0, depth}, floats_[row]), 1, factor);
    }
  }

  // Writes each of the batch's rows, plus any bias, to the row target_of(row) of `y`.
  template <class TargetOf>
  void run(const Batch& batch, const Launch& launch, char* y, Dtype dtype, TargetOf target_of,
           const float* bias = nullptr) const {
    const StridedRows elements(y, dtype);
    product_.run(
        batch, launch, [&](int64_t expert) { return matrix_of(experts_, expert); },
        [&](const Tile& tile, float* sums) {
          for (int channel = 0; channel < kSlabChannels; ++channel) sums[channel] *= factors_[tile.row];
          if (bias) add_to(sums, bias + tile.column, tile.count);
          write(elements, {0, target_of(tile.row) * experts_.out_channels + tile.column, tile.count}, sums);
        });
  }

 private:
  const Form& form(const Launch& launch) const {
    return experts_.is_fp8 ? kFp8 : dtype_ == LIGHTOP_INT8 ? integer_form(experts_.bits, launch) : kW4A16;
  }

  Experts experts_;
  Dtype dtype_;
  BatchProduct product_;
  BatchRows<int8_t> quanta_;
  BatchRows<float> floats_;
  float factors_[kBatchRows];
};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
