// A block of int8 rows times a slab of 8-bit weights, with exact sums.
//
// Both are widened to 16 bits, because x86's product of bytes saturates. Weights are read where they lie, a step at a
// time, and transposed so that each lane holds a channel: a tile of sums then stays in registers, and meets one
// broadcast pair of each row's values after another. Very few rows would not repay the transposition, so they take
// dot products along the depth instead.
#include "quant_gemm/slab.h"

namespace lightop::LIGHTOP_ISA {
namespace {

constexpr int kStepWords = kStepDepth / 4;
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

// Reads nothing beyond the matrix.
void load_step(const Matrix& matrix, int64_t slab, int64_t step, StepWords& words) {
  const int64_t across = matrix.channel_stride, along = matrix.depth_stride;
  const int64_t channels = std::min<int64_t>(kSlabChannels, matrix.channels - slab * kSlabChannels);
  const int64_t depth = std::min<int64_t>(kStepDepth, matrix.depth - step * kStepDepth);
  const int8_t* first = matrix.values + slab * kSlabChannels * across + step * kStepDepth * along;
  const bool is_whole = channels == kSlabChannels && depth == kStepDepth;
  const auto transpose = [&](const int8_t* lines, int64_t pitch) {
    for (int line = 0; line < kStepDepth / kLineBytes; ++line) {
      transpose_lines(lines + line * kLineBytes, pitch, words + line * kLineWords);
    }
  };
  if (along == 1 && is_whole) {
    transpose(first, across);
    for (int channel = 0; channel < kSlabChannels; ++channel) {
      for (int at = 0; at < kStepDepth; at += kLineBytes) fetch_ahead(first, channel * across + kDepthAhead + at);
    }
  } else if (along == 1) {
    int8_t padded[kSlabChannels][kStepDepth] = {};
    for (int64_t channel = 0; channel < channels; ++channel)
      std::copy_n(first + channel * across, depth, padded[channel]);
    transpose(padded[0], kStepDepth);
  } else {
    int8_t by_depth[kStepDepth][kSlabChannels] = {};
    for (int64_t at = 0; at < depth; ++at) {
      if (across == 1 && channels == kSlabChannels) {
        std::memcpy(by_depth[at], first + at * along, kSlabChannels);
      } else {
        for (int64_t channel = 0; channel < channels; ++channel)
          by_depth[at][channel] = first[channel * across + at * along];
      }
    }
    for (int word = 0; word < kStepWords; ++word) {
      for (int v = 0; v < kSlabVectors; ++v) {
        Words bytes{};
        for (int byte = 0; byte < 4; ++byte) {
          bytes |= (Words)load_unsigned_bytes(reinterpret_cast<uint8_t*>(by_depth[4 * word + byte]) + v * kLanes)
                   << 8 * byte;
        }
        words[word][v] = (Ints)bytes;
      }
    }
  }
}

struct ByChannel {
  static constexpr int kTileRows = 12 / kPairVectors;

  // A step of a slab, as pairs that match those of Step.
  struct Weights {
    Ints pairs[2 * kStepWords][kSlabVectors];
  };

  static void widen(const StepWords& words, Weights& weights) {
    for (int word = 0; word < kStepWords; ++word) {
      for (int v = 0; v < kSlabVectors; ++v) {
        weights.pairs[word][v] = even_bytes(words[word][v]);
        weights.pairs[kStepWords + word][v] = odd_bytes(words[word][v]);
      }
    }
  }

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
          const Step* values = opaque(rows + step * kRows);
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
  sum_in_parts<Ints>(
      matrix, slab, rows, kMostExactDepth / kStepDepth, sums, [&](int64_t step, int64_t end, Totals* totals) {
        if (takes_dots) {
          const int64_t steps = std::min(end, matrix.depth / kStepDepth) - step, pitch = matrix.channel_stride;
          const int8_t* weights = matrix.values + slab * kSlabChannels * pitch + step * kStepDepth;
          with_constant<1, 2, 3, 4, 5, 6>(rows, [&](auto count) {
            add_dot_products<count()>(weights, pitch, values + step * rows, steps, totals);
          });
          step += steps;
        }
        for (; step < end; ++step) {
          StepWords words;
          ByChannel::Weights weights;
          load_step(matrix, slab, step, words);
          ByChannel::widen(words, weights);
          tiles.multiply(weights, values + step * rows, totals);
        }
      });
}

}  // namespace

const Form kW8A8{sizeof(Step), store_step, multiply};

}  // namespace lightop::LIGHTOP_ISA
