// Expands 4-bit weights in registers, into the exact integers (value - zero point).
//
// Lane t of a channel's four has its words 4 * t on, with positions 4 * t to 4 * t + 3 of each 16: what int8 fragments
// want. A 16-bit fragment wants positions 2 * t and 8 + 2 * t, and the next of each. Gathered rows make up for that, by
// having each 16 positions' even ones first. For rows in the caller's order a lane instead reads the words of two lanes
// and picks its bytes, which costs up to 5%.
#pragma once

#include "quant_gemm/sm80/records.cuh"

namespace lightop::quant_gemm::gpu {

// A lane's share of its warp's slab: a quarter of each of two channels.
template <Form kForm, int kRows>
class Nibbles : public Records<kForm, kRows> {
  using Base = Records<kForm, kRows>;
  using S = Stage<kForm, kRows>;
  static constexpr int kWordSlices = row_planes(kForm), kLaneBytes = 16;

 public:
  struct Step {
    uint32_t words[2][4];
  };

  LIGHTOP_DEVICE Nibbles(const Product& p, int warp)
      : Base(p, warp), picks_bytes_(kWordSlices == 2 && p.has_callers_order) {
    const int lane = lane_id(), slab = S::kWeights + warp * S::kSlabBytes;
    if (!picks_bytes_) {
      weights_ = own_lane_value(slab + lane * kLaneBytes);
    } else {
      // Channels two apart share their banks, so they read their two sources in opposite orders.
      const bool is_swapped = lane & 8;
      const int source = lane / 4 * 4 + lane % 4 / 2 + 2 * is_swapped;
      weights_ = own_lane_value(slab + source * kLaneBytes);
      others_ = own_lane_value(slab + (source ^ 2) * kLaneBytes);
      picks_ = own_lane_value((is_swapped ? 0x1504 : 0x5140) + lane % 2 * 0x2222);
    }
  }

  LIGHTOP_DEVICE Step load_step(const char* stage) const {
    Step step;
    unrolled<2>([&](int half) { load_words<4>(stage + weights_ + half * S::kSlabBytes / 2, step.words[half]); });
    if (picks_bytes_) {
      unrolled<2>([&](int half) {
        uint32_t others[4];
        load_words<4>(stage + others_ + half * S::kSlabBytes / 2, others);
        unrolled<4>([&](int i) { step.words[half][i] = __byte_perm(step.words[half][i], others[i], picks_); });
      });
    }
    return step;
  }

  // The left operand for one slice of the step.
  LIGHTOP_DEVICE static uint4 operand(const Step& step, const typename Base::Group& group, int slice) {
    auto part = [&](int half, int which) {
      return expand(step.words[half][slice / kWordSlices] >> 4 * (which * kWordSlices + slice % kWordSlices),
                    group.zeros[half]);
    };
    return {part(0, 0), part(1, 0), part(0, 1), part(1, 1)};
  }

  // The same times its scales, which have the rows' dtype.
  LIGHTOP_DEVICE static uint4 scaled_operand(const Step& step, const typename Base::Group& group, int slice) {
    auto scaled = [&](uint32_t word, int half) {
      const uint32_t scales = pack_pair(group.scales[half], group.scales[half], Base::kDtype);
      const Pair product = __hmul2(reinterpret_cast<const Pair&>(word), reinterpret_cast<const Pair&>(scales));
      return reinterpret_cast<const uint32_t&>(product);
    };
    const uint4 exact = operand(step, group, slice);
    return {scaled(exact.x, 0), scaled(exact.y, 1), scaled(exact.z, 0), scaled(exact.w, 1)};
  }

 private:
  using Pair = std::conditional_t<Base::kDtype == LIGHTOP_FLOAT16, __half2, __nv_bfloat162>;

  // Takes the low nibble of each byte, or of each half. Bytes are offset by 128 meanwhile, so that none borrows.
  LIGHTOP_DEVICE static uint32_t expand(uint32_t word, uint32_t zeros) {
    if constexpr (Base::kDtype == LIGHTOP_INT8) {
      return ((word & 0x0F0F0F0F) + zeros) ^ Base::kSignBits;
    } else {
      const uint32_t values = ptx::masked_or(word, 0x000F000F, Base::kExponents);
      const Pair difference = __hsub2(reinterpret_cast<const Pair&>(values), reinterpret_cast<const Pair&>(zeros));
      return reinterpret_cast<const uint32_t&>(difference);
    }
  }

  bool picks_bytes_;
  int weights_, others_ = 0;
  uint32_t picks_ = 0;
};

}  // namespace lightop::quant_gemm::gpu
