// Packed experts, version 1. One form serves every device, and the family's checkpoints/layout.py writes it.
//
// Output channels come in slabs of 16 and depth in steps of 128, both padded. Padded depth meets zero activations.
//
//   weight  8 bits: [experts, channels, depth], as int8 or as FP8 (e4m3) that is not NaN.
//           4 bits: [experts, slabs, steps, 16 channels, 16 words], each nibble the value plus 8, in the order in which
//           tensor cores take them. Word 4 * t + j of a channel's step belongs to the step's jth 32 positions: its
//           byte i has position 4 * t + i of those in the low nibble, and 16 + 4 * t + i in the high one.
//   scales  [experts, slabs, groups] records, with one group if the scales are per channel. A record is a slab's 16
//           scales in their own dtype, and then, if there are zero points, a byte of each plus 8: from 0 to 16.
//   order   Optional, [experts, depth]. Which input channel each position multiplies, so that the channels of a group
//           are neighbours. Anything but an input channel's number means padding.
#pragma once

#include "generated/fused_experts_args.h"
#include "runtime/error.h"

namespace lightop::quant_gemm {

constexpr int kSlabChannels = 16, kStepDepth = 128;
constexpr int kNibbleOffset = 8;
// Sums of more products of int8 values than this could overflow 32 bits.
constexpr int kMostExactDepth = (1 << 17) - kStepDepth;

// The position in its step of a nibble of a channel's 16 words, counting nibbles from the lowest.
LIGHTOP_HOST_DEVICE constexpr int position_of_nibble(int word, int nibble) {
  return word % 4 * 32 + nibble % 2 * 16 + word / 4 * 4 + nibble / 2;
}

struct Experts {
  template <class Args>
  static Experts of(const Args& a) {
    return {a.weight,          a.scales,      a.order,      a.bits,
            a.out_channels,    a.in_channels, a.group_size, Dtype(a.scale_dtype),
            a.has_zero_points, a.fp8};
  }
  static Experts first_of(const FusedExpertsArgs& a) {
    return {a.w1_weight,          a.w1_scales,
            a.w1_order,           a.w1_bits,
            a.w1_out_channels,    a.w1_in_channels,
            a.w1_group_size,      Dtype(a.w1_scale_dtype),
            a.w1_has_zero_points, a.fp8};
  }
  static Experts second_of(const FusedExpertsArgs& a) {
    return {a.w2_weight,          a.w2_scales,
            a.w2_order,           a.w2_bits,
            a.w2_out_channels,    a.w2_in_channels,
            a.w2_group_size,      Dtype(a.w2_scale_dtype),
            a.w2_has_zero_points, a.fp8};
  }

  int64_t count() const { return weight.size(0); }
  int64_t slabs() const { return scales.size(1); }
  int64_t steps() const { return ceil_div(in_channels, kStepDepth); }
  int64_t groups() const { return scales.size(2); }
  int record_bytes() const { return scales.size(3); }

  // What float rows of that dtype are multiplied as.
  Dtype row_dtype(Dtype given, int64_t activation_bits) const {
    return is_fp8 ? Dtype{LIGHTOP_FLOAT8_E4M3FN} : activation_bits == 8 ? Dtype{LIGHTOP_INT8} : given;
  }

  // A copy on every call would cost more than the product.
  void require_dense() const {
    for (const Tensor& tensor : {weight, scales, order}) {
      if (tensor && !tensor.is_dense()) fail(LIGHTOP_INVALID_VALUE, "the tensors of packed experts must be contiguous");
    }
  }

  Tensor weight, scales, order;
  int64_t bits, out_channels, in_channels;
  int64_t group_size;  // 0 for a scale per channel
  Dtype scale_dtype;
  bool has_zero_points, is_fp8;
};

// A slot is one of a token's top_k choices. One whose id names no expert gives zeros if that is this, and else NaN.
constexpr int kNoExpert = -1;

}  // namespace lightop::quant_gemm
