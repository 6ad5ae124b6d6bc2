// Expands 4-bit weights in registers, into the exact integers (value - zero point). Scales apply to each group's sums
// afterwards, in float32, so no weight is ever rounded.
#pragma once

#include "gpu/ptx.cuh"
#include "quant_gemm/sm80/product.cuh"

namespace lightop::quant_gemm::gpu {

// The fields of a Product that describe its records, as constants.
template <Dtype kScaleDtype, bool kHasZeroPoints>
struct FixedRecords {
  static constexpr Dtype scale_dtype = kScaleDtype;
  static constexpr bool has_zero_points = kHasZeroPoints;
  static constexpr int record_bytes = kSlabChannels * (float_bytes(kScaleDtype) + kHasZeroPoints);
};

// A lane's share of its warp's slab: a quarter of each of two channels.
template <Form kForm, int kRows>
class Nibbles {
  using S = Stage<kForm, kRows>;
  static constexpr Dtype kDtype = row_dtype(kForm);

 public:
  struct Step {
    uint32_t words[2][4];
  };
  struct Group {
    float scales[2];
    uint32_t zeros[2];  // as `expand` wants them
  };

  // The shuffles keep the compiler from working these out again at every step.
  LIGHTOP_DEVICE Nibbles(const Product& p, int warp) : p_(p) {
    const int record = S::kRecords + warp * p.step_record_bytes(), channel = lane_id() / 4;
    const int scale_bytes = float_bytes(p.scale_dtype);
    weights_ = own_lane_value(S::kWeights + warp * S::kSlabBytes + lane_id() * 16);
    unrolled<2>([&](int half) { scales_[half] = own_lane_value(record + (channel + 8 * half) * scale_bytes / 4 * 4); });
    zeros_ = own_lane_value(record + kSlabChannels * scale_bytes + channel);
    selector_ = own_lane_value(scale_bytes == 4 ? 0x3210 : channel % 2 ? 0x3244 : 0x1044);
  }

  LIGHTOP_DEVICE Step load_step(const char* stage) const {
    Step step;
    unrolled<2>([&](int half) { load_words<4>(stage + weights_ + half * S::kSlabBytes / 2, step.words[half]); });
    return step;
  }

  LIGHTOP_DEVICE Group load_group(const char* stage, int index) const { return load_group(p_, stage, index); }

  template <class Records>
  LIGHTOP_DEVICE Group load_group(const Records& records, const char* stage, int index) const {
    const char* record = stage + index * records.record_bytes;
    Group group;
    unrolled<2>([&](int half) {
      // A 16-bit scale goes to the top of the word, where a bfloat16 is a float32 already.
      const uint32_t bits = __byte_perm(*reinterpret_cast<const uint32_t*>(record + scales_[half]), 0, selector_);
      group.scales[half] =
          records.scale_dtype == LIGHTOP_FLOAT16 ? unpack_pair(bits, LIGHTOP_FLOAT16).y : __uint_as_float(bits);
      const uint32_t zero = records.has_zero_points ? static_cast<uint8_t>(record[zeros_ + 8 * half]) : kNibbleOffset;
      group.zeros[half] = kDtype == LIGHTOP_INT8 ? kSignBits - zero * 0x01010101 : kExponents + zero * 0x00010001;
    });
    return group;
  }

  // The left operand for one slice of the step. In 16 bits it has each 16 positions' even ones first, as rows must too.
  LIGHTOP_DEVICE static uint4 operand(const Step& step, const Group& group, int slice) {
    constexpr int kWordSlices = row_planes(kForm);
    auto part = [&](int half, int which) {
      return expand(step.words[half][slice / kWordSlices] >> 4 * (which * kWordSlices + slice % kWordSlices),
                    group.zeros[half]);
    };
    return {part(0, 0), part(1, 0), part(0, 1), part(1, 1)};
  }

  template <int kCount>
  LIGHTOP_DEVICE static void add_scaled(const Group& group, const Sum<kForm> (&sums)[kCount], float* totals) {
    unrolled<kCount>([&](int i) { totals[i] += as_float(sums[i]) * group.scales[i / 2 % 2]; });
  }

 private:
  static constexpr uint32_t kSignBits = 0x80808080;
  // Of the powers of two whose last place is 1, so that a nibble in the mantissa is added to them.
  static constexpr uint32_t kExponents = kDtype == LIGHTOP_FLOAT16 ? 0x64006400 : 0x43004300;

  // Takes the low nibble of each byte, or of each half. Bytes are offset by 128 meanwhile, so that none borrows.
  LIGHTOP_DEVICE static uint32_t expand(uint32_t word, uint32_t zeros) {
    if constexpr (kDtype == LIGHTOP_INT8) {
      return ((word & 0x0F0F0F0F) + zeros) ^ kSignBits;
    } else {
      using Pair = std::conditional_t<kDtype == LIGHTOP_FLOAT16, __half2, __nv_bfloat162>;
      const uint32_t values = ptx::masked_or(word, 0x000F000F, kExponents);
      const Pair difference = __hsub2(reinterpret_cast<const Pair&>(values), reinterpret_cast<const Pair&>(zeros));
      return reinterpret_cast<const uint32_t&>(difference);
    }
  }

  const Product& p_;
  int weights_, scales_[2], zeros_;
  uint32_t selector_;
};

}  // namespace lightop::quant_gemm::gpu
