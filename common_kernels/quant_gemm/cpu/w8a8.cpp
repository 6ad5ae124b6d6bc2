// A block of int8 rows times a slab of 8-bit weights, with exact sums.
//
// Both are widened to 16 bits, because x86's product of bytes saturates. Weights are read where they lie, a step at a
// time, and transposed so that each lane holds a channel: a tile of sums then stays in registers, and meets one
// broadcast pair of each row's values after another. Very few rows would not repay the transposition, so they take
// dot products along the depth instead.
#include "quant_gemm/cpu/slab.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

constexpr int kStepWords = kStepDepth / 4;
constexpr int kExactSteps = kMostExactDepth / kStepDepth;
constexpr int kMostDotRows = 6;
constexpr int kDepthAhead = 2 * kStepDepth;

// The even positions, then the odd ones, which is how shifts take a word of weights apart.
struct Step {
  int16_t values[kStepDepth];
};

void store_step(const void* values, void* target) {
  Step& step = *static_cast<Step*>(target);
  for (int at = 0; at < kStepDepth; at += sizeof(Ints)) {
    const Ints bytes = WholeStep{at}.load<Ints>(static_cast<const int8_t*>(values));
    WholeStep{at / 2}.store(step.values, even_bytes(bytes));
    WholeStep{(kStepDepth + at) / 2}.store(step.values, odd_bytes(bytes));
  }
}

using Totals = Ints[kSlabVectors];
using StepWords = Ints[kStepWords][kSlabVectors];

// One step of a slab, which the matrix's edges may cut short.
struct Patch {
  Patch(const Matrix& matrix, int64_t slab, int64_t step)
      : across(matrix.channel_stride),
        along(matrix.depth_stride),
        channels(std::min<int64_t>(kSlabChannels, matrix.channels - slab * kSlabChannels)),
        depth(std::min<int64_t>(kStepDepth, matrix.depth - step * kStepDepth)),
        first(matrix.values + slab * kSlabChannels * across + step * kStepDepth * along) {}

  int64_t across, along, channels, depth;
  const int8_t* first;
};

void transpose_step(const int8_t* first, int64_t pitch, StepWords& words) {
  for (int line = 0; line < kStepDepth / kLineBytes; ++line) {
    transpose_lines(first + line * kLineBytes, pitch, words + line * kLineWords);
  }
}

void load_consecutive_depth(const Patch& patch, StepWords& words) {
  if (patch.channels == kSlabChannels && patch.depth == kStepDepth) {
    transpose_step(patch.first, patch.across, words);
    for (int channel = 0; channel < kSlabChannels; ++channel) {
      for (int at = 0; at < kStepDepth; at += kLineBytes)
        fetch_ahead(patch.first, channel * patch.across + kDepthAhead + at);
    }
    return;
  }
  int8_t padded[kSlabChannels][kStepDepth] = {};
  for (int64_t channel = 0; channel < patch.channels; ++channel) {
    std::copy_n(patch.first + channel * patch.across, patch.depth, padded[channel]);
  }
  transpose_step(padded[0], kStepDepth, words);
}

void load_strided_depth(const Patch& patch, StepWords& words) {
  uint8_t padded[kStepDepth][kSlabChannels] = {};
  for (int64_t at = 0; at < patch.depth; ++at) {
    const int8_t* source = patch.first + at * patch.along;
    if (patch.across == 1 && patch.channels == kSlabChannels) {
      std::memcpy(padded[at], source, kSlabChannels);
    } else {
      for (int64_t channel = 0; channel < patch.channels; ++channel)
        padded[at][channel] = source[channel * patch.across];
    }
  }
  for (int word = 0; word < kStepWords; ++word) {
    for (int v = 0; v < kSlabVectors; ++v) {
      Words bytes{};
      for (int at = 0; at < 4; ++at) bytes |= (Words)load_unsigned_bytes(padded[4 * word + at] + v * kLanes) << 8 * at;
      words[word][v] = (Ints)bytes;
    }
  }
}

struct ByChannel {
  static constexpr int kTileRows = 12 / kPairVectors;

  // As pairs that match those of Step.
  struct Weights {
    explicit Weights(const Patch& patch) {
      StepWords words;
      patch.along == 1 ? load_consecutive_depth(patch, words) : load_strided_depth(patch, words);
      for (int word = 0; word < kStepWords; ++word) {
        for (int v = 0; v < kSlabVectors; ++v) {
          pairs[word][v] = even_bytes(words[word][v]);
          pairs[kStepWords + word][v] = odd_bytes(words[word][v]);
        }
      }
    }

    Ints pairs[2 * kStepWords][kSlabVectors];
  };

  template <int kRows>
  [[gnu::flatten]] static void multiply(const Weights& weights, const Step* rows, Totals* totals) {
    for (int first = 0; first < kSlabVectors; first += kPairVectors) {
      Ints sums[kRows][kPairVectors];
      unrolled<kRows>([&](auto r) { unrolled<kPairVectors>([&](auto v) { sums[r][v] = totals[r][first + v]; }); });
      for (int pair = 0; pair < 2 * kStepWords; ++pair) {
        Ints factors[kPairVectors];
        unrolled<kPairVectors>([&](auto v) { factors[v] = weights.pairs[pair][first + v]; });
        unrolled<kRows>([&](auto r) {
          const Ints values = splat_word(rows[r].values + 2 * pair);
          unrolled<kPairVectors>([&](auto v) { add_in_place(sums[r][v], dot_of_halves(factors[v], values)); });
        });
      }
      unrolled<kRows>([&](auto r) { unrolled<kPairVectors>([&](auto v) { totals[r][first + v] = sums[r][v]; }); });
    }
  }
};

// For a whole slab with consecutive depth, and whole steps.
template <int kRows>
[[gnu::flatten]] void add_dot_products(const int8_t* weights, int64_t pitch, const Step* rows, int64_t steps,
                                       Totals* totals) {
  constexpr int kChannels = kRows == 1 ? 4 : kRows <= 3 ? 2 : 1;
  for (int first = 0; first < kSlabChannels; first += kChannels, weights += kChannels * pitch) {
    Ints sums[kRows][kChannels] = {};
    for (int64_t step = 0; step < steps; ++step) {
      for (int at = 0; at < kStepDepth; at += sizeof(Ints)) {
        unrolled<kChannels>([&](auto c) {
          const Step* values = opaque(rows + step * kRows);  // or GCC would keep the rows in registers, and spill
          const int64_t offset = c() * pitch + step * kStepDepth + at;
          if (at % kLineBytes == 0) fetch_ahead(weights, offset + kChannels * pitch);
          const Ints bytes = WholeStep{offset}.load<Ints>(weights), even = even_bytes(bytes), odd = odd_bytes(bytes);
          unrolled<kRows>([&](auto r) {
            add_in_place(sums[r][c], dot_of_halves(even, WholeStep{at / 2}.load<Ints>(values[r].values)));
            add_in_place(sums[r][c], dot_of_halves(odd, WholeStep{(kStepDepth + at) / 2}.load<Ints>(values[r].values)));
          });
        });
      }
    }
    unrolled<kRows>([&](auto r) {
      unrolled<kChannels>(
          [&](auto c) { totals[r][(first + c) / kLanes][(first + c) % kLanes] += sum_of_lanes(sums[r][c]); });
    });
  }
}

void multiply(const Matrix& matrix, int64_t slab, const void* block, int rows, SlabSums& sums) {
  const Step* values = static_cast<const Step*>(block);
  const bool takes_dots =
      rows <= kMostDotRows && matrix.depth_stride == 1 && (slab + 1) * kSlabChannels <= matrix.channels;
  const RowTiles<ByChannel> tiles(rows);
  sum_in_parts<Ints>(matrix, slab, rows, kExactSteps, sums, [&](int64_t step, int64_t end, Totals* totals) {
    if (takes_dots) {
      const int64_t steps = std::min(end, matrix.depth / kStepDepth) - step;
      with_constant<1, 2, 3, 4, 5, 6>(rows, [&](auto count) {
        add_dot_products<count()>(Patch(matrix, slab, step).first, matrix.channel_stride, values + step * rows, steps,
                                  totals);
      });
      step += steps;
    }
    for (; step < end; ++step)
      tiles.multiply(ByChannel::Weights(Patch(matrix, slab, step)), values + step * rows, totals);
  });
}

}  // namespace

const Form kW8A8{sizeof(Step), store_step, multiply};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
