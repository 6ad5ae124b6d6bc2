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
        is_grouped_(matrix.experts->group_size != 0),
        has_zero_points_(matrix.experts->has_zero_points),
        groups_(is_grouped_ ? kStepDepth / static_cast<int>(matrix.experts->group_size) : 1) {
    if (!is_grouped_) load_record(records_, 0);
  }

  // Of a step: 1, 2 or 4.
  int groups() const { return groups_; }
  int group_of(int run) const { return run * groups_ / kStepRuns; }
  bool has_zero_points() const { return has_zero_points_; }

  // Loads the step's scales and zeros, and returns its lines.
  LIGHTOP_INLINE const int8_t* load(int64_t step) {
    for (int group = 0; is_grouped_ && group < groups_; ++group) {
      const uint8_t* record = records_ + (step * groups_ + group) * record_bytes_;
      fetch_ahead(record, kStepsAhead * groups_ * record_bytes_);
      load_record(record, group);
    }
    return values_ + step * kStepBytes;
  }

  // Call it once for each channel of a step's lines.
  LIGHTOP_INLINE static void fetch_later_line(const int8_t* lines, int64_t channel) {
    fetch_ahead(lines, kStepsAhead * kStepBytes + channel * kLineBytes);
  }

  // As load, but gives each word of the lines with a channel in each lane.
  LIGHTOP_INLINE void load_transposed(int64_t step, Ints (*words)[kSlabVectors]) {
    const int8_t* lines = load(step);
    for (int channel = 0; channel < kSlabChannels; ++channel) fetch_later_line(lines, channel);
    transpose_lines(lines, kLineBytes, words);
  }

  // By group, with a channel in each lane. Scales that are per channel are left for sum_in_parts, and are 1 here.
  Vec scales[kStepRuns][kSlabVectors];
  Ints zeros[kStepRuns][kSlabVectors];

 private:
  static constexpr int kStepBytes = kSlabChannels * kLineBytes, kStepsAhead = 4;

  LIGHTOP_INLINE void load_record(const uint8_t* record, int group) {
    const uint8_t* stored_zeros = record + kSlabChannels * float_bytes(dtype_);
    for (int v = 0; v < kSlabVectors; ++v) {
      scales[group][v] = is_grouped_ ? scales_of(record, dtype_, v) : splat(1);
      zeros[group][v] = has_zero_points_ ? load_unsigned_bytes(stored_zeros + v * kLanes) : Ints{} + kNibbleOffset;
    }
  }

  const int8_t* values_;
  const uint8_t* records_;
  Dtype dtype_;
  int record_bytes_;
  bool is_grouped_, has_zero_points_;
  int groups_;
};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
