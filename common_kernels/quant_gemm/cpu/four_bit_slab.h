// A slab of 4-bit weights on the CPU, a step at a time: a line of nibbles for each channel, and the groups' records.
#pragma once

#include "quant_gemm/cpu/slab.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

// A run of positions never crosses a group. Word w of a line belongs to run w % kStepRuns.
constexpr int kRunDepth = 32, kStepRuns = kStepDepth / kRunDepth, kRunWords = kLineWords / kStepRuns;
// Float32 holds the sum of this many steps of int8 values times weights less their zero points, which reach 16.
constexpr int64_t kExactSteps = (1 << 24) / (128 * 16) / kStepDepth;

class FourBitSlab {
 public:
  FourBitSlab(const Matrix& matrix, int64_t slab)
      : values_(matrix.values + slab * kSlabChannels * matrix.channel_stride),
        records_(first_record(matrix, slab)),
        dtype_(matrix.experts->scale_dtype),
        record_bytes_(matrix.experts->record_bytes()),
        group_runs_(matrix.experts->group_size / kRunDepth),
        has_zero_points_(matrix.experts->has_zero_points) {
    if (group_runs_ == 0) load_record(records_, 0, kStepRuns);
  }

  // Loads the step's scales and zeros, and returns its lines.
  LIGHTOP_INLINE const int8_t* load(int64_t step) {
    constexpr int kStepBytes = kSlabChannels * kLineBytes, kStepsAhead = 4;
    const int8_t* lines = values_ + step * kStepBytes;
    for (int at = 0; at < kStepBytes; at += kLineBytes) fetch_ahead(lines, kStepsAhead * kStepBytes + at);
    with_constant<1, 2, 4>(group_runs_, [&](auto runs) {
      constexpr int kGroups = kStepRuns / runs();
      unrolled<kGroups>([&](auto group) {
        const uint8_t* record = records_ + (step * kGroups + group()) * record_bytes_;
        fetch_ahead(record, kStepsAhead * kGroups * record_bytes_);
        load_record(record, group() * runs(), runs());
      });
    });
    return lines;
  }

  // With a channel in each lane. Scales that are per channel are left for sum_in_parts, and are 1 here.
  Vec scales[kStepRuns][kSlabVectors];
  Ints zeros[kStepRuns][kSlabVectors];

 private:
  LIGHTOP_INLINE void load_record(const uint8_t* record, int first_run, int runs) {
    const uint8_t* stored_zeros = record + kSlabChannels * float_bytes(dtype_);
    for (int v = 0; v < kSlabVectors; ++v) {
      const Vec scale = group_runs_ ? scales_of(record, dtype_, v) : splat(1);
      const Ints zero = has_zero_points_ ? load_unsigned_bytes(stored_zeros + v * kLanes) : Ints{} + kNibbleOffset;
      for (int run = first_run; run < first_run + runs; ++run) scales[run][v] = scale, zeros[run][v] = zero;
    }
  }

  const int8_t* values_;
  const uint8_t* records_;
  Dtype dtype_;
  int record_bytes_, group_runs_;
  bool has_zero_points_;
};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
