// The operands of a product without tensor cores. A line is a row, or a channel's weights.
//
// Four neighbouring threads read a step of a line, a quarter each, and expand it into words for multiply_add: four
// int8 values, or one float32. Expanding is exact, zero points included. A quarter has four parts, and both operands
// have the same positions in the same words. With 4-bit weights, part j holds positions of the step's jth 32 alone,
// which lie in one group.
#pragma once

#include "quant_gemm/gpu/runs.cuh"
#include "quant_gemm/gpu/tiling.h"

namespace lightop::quant_gemm::gpu {

constexpr int kQuarters = 4, kParts = 4;

constexpr bool has_integers(Form form) { return row_dtype(form) == LIGHTOP_INT8; }
// Whether the whole depth is summed as integers, and scaled afterwards.
constexpr bool sums_exactly(Form form) { return has_integers(form) && !scales_groups(form); }

template <Form kForm>
constexpr int kPartWords = has_integers(kForm)  ? 2
                           : has_records(kForm) ? 8
                                                : 4;
template <Form kForm>
using Part = RawChunk<kPartWords<kForm>>;

LIGHTOP_DEVICE void multiply_add(float& sum, uint32_t a, uint32_t b) {
  sum = fmaf(__uint_as_float(a), __uint_as_float(b), sum);
}

LIGHTOP_DEVICE void multiply_add(uint32_t& sum, uint32_t a, uint32_t b) {
#if defined(__gfx900__) || defined(__gfx902__) || defined(__gfx904__) || defined(__gfx909__) || defined(__gfx90c__)
  // These lack the instruction.
  unrolled<4>([&](int i) { sum += static_cast<int8_t>(a >> 8 * i) * static_cast<int8_t>(b >> 8 * i); });
#else
  sum = __builtin_amdgcn_sdot4(a, b, sum, false);
#endif
}

// Where a channel's weights and records are. A channel past the last repeats it.
template <Form kForm>
class Channel {
 public:
  Channel() = default;
  LIGHTOP_DEVICE Channel(const Product& p, const Tile& tile, int within)
      : row_(p.weight_row(tile) + min(within, p.channels - 1 - tile.first_channel)) {}

  LIGHTOP_DEVICE const char* weights(const Product& p) const {
    if (!has_nibbles(kForm)) return p.weights.data + row_ * p.weights.pitch;
    return p.weights.data + slab() * p.weights.pitch + in_slab() * kStepDepth / 2;
  }

  // Of the sum of a group that ends with that part.
  LIGHTOP_DEVICE float group_scale(const Product& p, int step, int part) const {
    if (!scales_groups(kForm)) return 1;
    const char* scale = record(p, step, part) + in_slab() * float_bytes(p.scale_dtype);
    return unpack(load_whole<1>(scale, p.scale_dtype), p.scale_dtype)[0];
  }

  LIGHTOP_DEVICE uint32_t zero_point(const Product& p, int step, int part) const {
    if (!p.has_zero_points) return kNibbleOffset;
    return static_cast<uint8_t>(record(p, step, part)[p.record_bytes - kSlabChannels + in_slab()]);
  }

  // Of the whole sum.
  LIGHTOP_DEVICE float scale(const Product& p) const {
    return p.channel_scales.value(p.channel_scales.load_one(int64_t{slab()} * p.slab_scale_spacing + in_slab()), 1);
  }

 private:
  LIGHTOP_DEVICE int slab() const { return row_ / kSlabChannels; }
  LIGHTOP_DEVICE int in_slab() const { return row_ % kSlabChannels; }
  LIGHTOP_DEVICE const char* record(const Product& p, int step, int part) const {
    const int group = p.is_grouped ? (step * kParts + part) * p.step_groups / kParts : 0;
    return p.records.data + slab() * p.records.pitch + int64_t{group} * p.record_bytes;
  }

  uint32_t row_;
};

template <Form kForm>
LIGHTOP_DEVICE bool ends_group(const Product& p, int part) {
  return part == kParts - 1 || (has_nibbles(kForm) && (part + 1) * p.step_groups % kParts == 0);
}

// A quarter of either operand, where the weights are not 4-bit: 32 consecutive bytes, at any alignment.
template <Form kForm>
class ByteQuarter {
 public:
  ByteQuarter() = default;
  LIGHTOP_DEVICE ByteQuarter(const Product& p, const char* line, int step, int quarter) {
    unrolled<2>([&](int half) {
      const int first = step * kTileRowBytes + (2 * quarter + half) * kRunLength;
      runs_[half] = load_byte_run(line + first, p.row_bytes - first);
    });
  }
  LIGHTOP_DEVICE ByteQuarter(const Product& p, Channel<kForm> channel, int step, int quarter)
      : ByteQuarter(p, channel.weights(p), step, quarter) {}

  LIGHTOP_DEVICE Part<kForm> operator[](int part) const {
    Part<kForm> expanded;
    unrolled<kPartWords<kForm>>([&](int i) {
      constexpr int kShared = kPartWords<kForm> / 2;  // how many come from one stored word
      const uint32_t word = runs_[part / 2].words[part % 2 * 2 + i / kShared];
      if constexpr (has_integers(kForm)) {
        expanded.words[i] = word;
      } else if constexpr (kForm == Form::kFp8) {
        expanded.words[i] = __float_as_uint(fp8_value(word >> 8 * (i % kShared)));
      } else {
        const float2 pair = unpack_pair(word, row_dtype(kForm));
        expanded.words[i] = __float_as_uint(i % kShared ? pair.y : pair.x);
      }
    });
    return expanded;
  }

 private:
  ByteRun runs_[2];
};

// A quarter of 4-bit weights: a word for each part, with four positions of each half of its 32. See format.h.
template <Form kForm>
class NibbleQuarter {
 public:
  NibbleQuarter() = default;
  LIGHTOP_DEVICE NibbleQuarter(const Product& p, Channel<kForm> channel, int step, int quarter) {
    constexpr int64_t kStepBytes = kSlabChannels * kStepDepth / 2;
    load_words<kParts>(channel.weights(p) + step * kStepBytes + quarter * sizeof words_, words_);
    unrolled<kParts>([&](int part) {
      zeros_[part] = part == 0 || ends_group<kForm>(p, part - 1) ? channel.zero_point(p, step, part) : zeros_[part - 1];
    });
  }

  LIGHTOP_DEVICE Part<kForm> operator[](int part) const {
    Part<kForm> expanded;
    unrolled<2>([&](int half) {
      const uint32_t bytes = words_[part] >> 4 * half & 0x0F0F0F0F;
      if constexpr (has_integers(kForm)) {
        constexpr uint32_t kSignBits = 0x80808080;  // added meanwhile, so that no byte borrows
        expanded.words[half] = (bytes + kSignBits - zeros_[part] * 0x01010101) ^ kSignBits;
      } else {
        unrolled<4>([&](int i) {
          const float weight = static_cast<float>(bytes >> 8 * i & 0xFF) - static_cast<float>(zeros_[part]);
          expanded.words[4 * half + i] = __float_as_uint(weight);
        });
      }
    });
    return expanded;
  }

 private:
  uint32_t words_[kParts], zeros_[kParts];
};

// The quarter of a gathered row that meets those. It is read a part at a time.
template <Form kForm>
class RowQuarterForNibbles {
 public:
  RowQuarterForNibbles() = default;
  LIGHTOP_DEVICE RowQuarterForNibbles(const Product& p, const char* line, int step, int quarter)
      : first_(line + step * p.terms * kStepBytes + 4 * quarter), terms_(p.terms) {}

  LIGHTOP_DEVICE Part<kForm> operator[](int part) const {
    Part<kForm> expanded;
    unrolled<2>([&](int half) {
      const char* run = first_ + (2 * part + half) * kRunBytes;
      if constexpr (has_integers(kForm)) {
        load_words<1>(run, expanded.words + half);
      } else {
        Chunk<4> values = term_at(run);
        if (terms_ > 1) {
          unrolled<Product::kFloat32Terms - 1>([&](int term) { add(values, term_at(run + (term + 1) * kStepBytes)); });
        }
        unrolled<4>([&](int i) { expanded.words[4 * half + i] = __float_as_uint(values[i]); });
      }
    });
    return expanded;
  }

 private:
  static constexpr int kRunBytes = row_planes(kForm) * kRunLength, kStepBytes = row_planes(kForm) * kTileRowBytes;

  // A run has its even positions first.
  LIGHTOP_DEVICE static Chunk<4> term_at(const char* run) {
    uint32_t words[2];
    unrolled<2>([&](int parity) { load_words<1>(run + parity * kRunBytes / 2, words + parity); });
    const float2 evens = unpack_pair(words[0], row_dtype(kForm)), odds = unpack_pair(words[1], row_dtype(kForm));
    return {evens.x, odds.x, evens.y, odds.y};
  }

  const char* first_;
  int terms_;
};

template <Form kForm>
using WeightQuarter = std::conditional_t<has_nibbles(kForm), NibbleQuarter<kForm>, ByteQuarter<kForm>>;
template <Form kForm>
using RowQuarter = std::conditional_t<has_nibbles(kForm), RowQuarterForNibbles<kForm>, ByteQuarter<kForm>>;

// A row past the tile's last repeats it.
LIGHTOP_DEVICE const char* row_line(const Product& p, const Tile& tile, int within) {
  return p.rows.data + (tile.first_row + min(within, tile.rows - 1)) * p.rows.pitch;
}

// Scales the sum of a row and a channel of the tile, adds the bias and stores it, if the product has such a result.
template <Form kForm>
LIGHTOP_DEVICE void finish(const Product& p, const Tile& tile, int row_within, int channel_within, float sum) {
  const int row = tile.first_row + row_within, channel = tile.first_channel + channel_within;
  if (row_within >= tile.rows || channel >= p.channels) return;
  const float row_scale = p.row_scales.value(p.row_scales.load_one(row), 1);
  const float bias = p.bias.value(p.bias.load_one(channel));
  const Chunk<1> result{sum * Channel<kForm>(p, tile, channel_within).scale(p) * row_scale + bias};
  store_whole(p.y.address(p.destinations ? p.destinations[row] : row, channel), p.y.dtype, pack(result, p.y.dtype));
}

}  // namespace lightop::quant_gemm::gpu
