// Reads a stage's scales and zero points. Scales apply to each group's sums, in float32, unless rounds_weights.
#pragma once

#include "gpu/ptx.cuh"
#include "quant_gemm/gpu/product.cuh"

namespace lightop::quant_gemm::gpu {

// The fields of a Product that describe its records, as constants.
template <Dtype kScaleDtype, bool kHasZeroPoints>
struct FixedRecords {
  static constexpr Dtype scale_dtype = kScaleDtype;
  static constexpr bool has_zero_points = kHasZeroPoints;
  static constexpr int record_bytes = kSlabChannels * (float_bytes(kScaleDtype) + kHasZeroPoints);
};

// Those of a lane's two channels of its warp's slab.
template <Form kForm, int kRows>
class Records {
 public:
  struct Group {
    float scales[2];
    uint32_t zeros[2];  // as Nibbles::expand wants them
  };

  // The shuffles keep the compiler from working these out again at every step.
  LIGHTOP_DEVICE Records(const Product& p, int warp) : p_(p) {
    const int record = Stage<kForm, kRows>::kRecords + warp * p.step_record_bytes(), channel = lane_id() / 4;
    const int scale_bytes = float_bytes(p.scale_dtype);
    unrolled<2>([&](int half) { scales_[half] = own_lane_value(record + (channel + 8 * half) * scale_bytes / 4 * 4); });
    zeros_ = own_lane_value(record + kSlabChannels * scale_bytes + channel);
    selector_ = own_lane_value(scale_bytes == 4 ? 0x3210 : channel % 2 ? 0x3244 : 0x1044);
  }

  LIGHTOP_DEVICE Group load_group(const char* stage, int index) const { return load_group(p_, stage, index); }

  template <class Layout>
  LIGHTOP_DEVICE Group load_group(const Layout& layout, const char* stage, int index) const {
    const char* record = stage + index * layout.record_bytes;
    Group group;
    unrolled<2>([&](int half) {
      // A 16-bit scale goes to the top of the word, where a bfloat16 is a float32 already.
      const uint32_t bits = __byte_perm(*reinterpret_cast<const uint32_t*>(record + scales_[half]), 0, selector_);
      group.scales[half] =
          layout.scale_dtype == LIGHTOP_FLOAT16 ? unpack_pair(bits, LIGHTOP_FLOAT16).y : __uint_as_float(bits);
      const uint32_t zero = layout.has_zero_points ? static_cast<uint8_t>(record[zeros_ + 8 * half]) : kNibbleOffset;
      group.zeros[half] = kDtype == LIGHTOP_INT8 ? kSignBits - zero * 0x01010101 : kExponents + zero * 0x00010001;
    });
    return group;
  }

  template <int kCount>
  LIGHTOP_DEVICE static void add_scaled(const Group& group, const Sum<kForm> (&sums)[kCount], float* totals) {
    unrolled<kCount>([&](int i) { totals[i] += as_float(sums[i]) * group.scales[i / 2 % 2]; });
  }

 protected:
  static constexpr Dtype kDtype = row_dtype(kForm);
  static constexpr uint32_t kSignBits = 0x80808080;
  // Of the powers of two whose last place is 1, so that a nibble in the mantissa is added to them.
  static constexpr uint32_t kExponents = kDtype == LIGHTOP_FLOAT16 ? 0x64006400 : 0x43004300;

 private:
  const Product& p_;
  int scales_[2], zeros_;
  uint32_t selector_;
};

}  // namespace lightop::quant_gemm::gpu
