// Builds one row's logits, a chunk at a time and to the same bits in both directions.
#pragma once

#include "softmax/gpu/problem.cuh"

namespace lightop::softmax::gpu {

// A byte for each element, which is not zero where the key is hidden.
template <int kSize>
struct HiddenKeys {
  uint32_t words[kSize / 4];
};

template <int kSize>
LIGHTOP_DEVICE HiddenKeys<kSize> load_each_flag(const char* address, ElementSet elements, int64_t stride) {
  HiddenKeys<kSize> flags{};
  unrolled<kSize>([&](int i) {
    if (elements >> i & 1) flags.words[i / 4] |= uint32_t{address[i * stride] != 0} << 8 * (i % 4);
  });
  return flags;
}

template <int kSize>
__device__ __noinline__ HiddenKeys<kSize> load_each_flag_out_of_line(const char* address, ElementSet elements,
                                                                     int64_t stride) {
  return load_each_flag<kSize>(address, elements, stride);
}

// Here and below, `Int` must hold the number of rows and the width.
template <class Int>
LIGHTOP_DEVICE const char* mask_row(const Attention& attention, Int row) {
  return attention.masked_out.data + attention.masked_out.offset_of(row);
}

template <int kSize, bool kUsuallyAligned, class Int>
LIGHTOP_DEVICE HiddenKeys<kSize> load_hidden_keys(const Attention& attention, const char* row, Int column,
                                                  ElementSet elements) {
  HiddenKeys<kSize> flags{};
  if (!elements) return flags;
  const int64_t stride = attention.masked_out.column_stride;
  const char* address = row + column * stride;
  if constexpr (kUsuallyAligned) {
    if (elements != kAllElements<kSize> || stride != 1 || !is_aligned(address, kSize)) {
      return load_each_flag_out_of_line<kSize>(address, elements, stride);
    }
    load_words<kSize / 4>(address, flags.words);
  } else {
    // Whole words cover the chunk at any alignment. Flags outside the set do no harm, but may lie outside the mask.
    const int skipped = reinterpret_cast<uintptr_t>(address) % 4;
    const auto* words = reinterpret_cast<const uint32_t*>(address - skipped);
    if (!attention.mask_extent.holds(words, kSize + 4))
      return load_each_flag_out_of_line<kSize>(address, elements, stride);
    unrolled<kSize / 4>([&](int i) { flags.words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skipped); });
  }
  return flags;
}

// The bias usually broadcasts and so stays in L2. It is read directly, not prefetched.
template <int kSize, class Int>
class RowLogits {
 public:
  LIGHTOP_DEVICE RowLogits(const Attention& attention, Int row, Int width) : attention_(attention), visible_(width) {
    if (attention.bias)
      bias_row_ = attention.bias.data + attention.bias.offset_of(row) * float_bytes(attention.bias.dtype);
    if (const Causality& causality = attention.causality; causality.active) {
      const std::make_unsigned_t<Int> number = row;
      const int64_t seen = causality.keys_of_first + number % static_cast<decltype(number)>(causality.queries);
      visible_ = min(max(seen, int64_t{0}), int64_t{width});
    }
  }

  // Elements outside the set become minus infinity too.
  LIGHTOP_DEVICE void build(Int column, ElementSet elements, HiddenKeys<kSize> flags, Chunk<kSize>& z) const {
    attention_.bias ? scale_and_add(unpack(load_bias(column, elements), attention_.bias.dtype), z) : scale(z);
    if (attention_.causality.active) elements &= elements_within<kSize>(column, visible_);
    if (attention_.masked_out) {
      // A multiplication spreads four bits over four bytes, so one pass hides all that must be.
      unrolled<kSize / 4>([&](int i) { flags.words[i] |= (~elements >> 4 * i & 15) * 0x00204081 & 0x01010101; });
      hide(flags, z);
    } else if (elements != kAllElements<kSize>) {
      keep_only(elements, z, -INFINITY);
    }
  }

  // The same for all of a thread's chunks, with each branch taken once. `places` gives their column(c) and owned(c).
  // The bias must be float32 or Places::kDtype, its keys adjacent and, if Places::kAligned, its chunks aligned.
  template <class Places, int kChunks>
  LIGHTOP_DEVICE void build(const Places& places, const HiddenKeys<kSize> (&flags)[kChunks],
                            Chunk<kSize> (&z)[kChunks]) const {
    if (attention_.bias) {
      auto add_as = [&](Dtype dtype) {
        unrolled<kChunks>([&](int c) {
          const char* const address = bias_row_ + places.column(c) * float_bytes(dtype);
          const RawChunk<kSize> raw = Places::kAligned && places.owned(c)
                                          ? load_whole<kSize>(address, dtype)
                                          : load_each<kSize>(address, dtype, Places::kAligned ? 0 : places.owned(c), 1);
          scale_and_add(unpack(raw, dtype), z[c]);
        });
      };
      attention_.bias.dtype == LIGHTOP_FLOAT32 ? add_as(LIGHTOP_FLOAT32) : add_as(Places::kDtype);
    } else {
      unrolled<kChunks>([&](int c) { scale(z[c]); });
    }
    if (attention_.masked_out) unrolled<kChunks>([&](int c) { hide(flags[c], z[c]); });
    if (attention_.causality.active) {
      unrolled<kChunks>([&](int c) {
        const int visible = visible_ - places.column(c);
        unrolled<kSize>([&](int i) { z[c][i] = i < visible ? z[c][i] : -INFINITY; });
      });
    }
    unrolled<kChunks>([&](int c) { keep_only(places.owned(c), z[c], -INFINITY); });
  }

 private:
  LIGHTOP_DEVICE void scale(Chunk<kSize>& z) const {
    unrolled<kSize>([&](int i) { z[i] = __fmul_rn(z[i], attention_.scale); });
  }
  LIGHTOP_DEVICE void scale_and_add(const Chunk<kSize>& bias, Chunk<kSize>& z) const {
    unrolled<kSize>([&](int i) { z[i] = fmaf(z[i], attention_.scale, bias[i]); });
  }
  LIGHTOP_DEVICE static void hide(const HiddenKeys<kSize>& flags, Chunk<kSize>& z) {
    unrolled<kSize>([&](int i) { z[i] = flags.words[i / 4] & 0xFFu << 8 * (i % 4) ? -INFINITY : z[i]; });
  }

  LIGHTOP_DEVICE RawChunk<kSize> load_bias(Int column, ElementSet elements) const {
    const Dtype dtype = attention_.bias.dtype;
    const int64_t stride = attention_.bias.column_stride;
    const char* address = bias_row_ + column * stride * float_bytes(dtype);
    if (moves_whole<kSize>(address, dtype, elements, stride)) return load_whole<kSize>(address, dtype);
    return elements ? load_each_out_of_line<kSize>(address, dtype, elements, stride) : RawChunk<kSize>{};
  }

  const Attention& attention_;
  const char* bias_row_ = nullptr;
  Int visible_;
};

}  // namespace lightop::softmax::gpu
