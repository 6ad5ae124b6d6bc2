// A block of int8 rows times a slab of 8-bit weights, with exact sums.
//
// Weights are read where they lie, a step at a time, and transposed so that each lane holds a channel: a tile of sums
// then stays in registers, and meets one broadcast word of each row after another. Very few rows would not repay the
// transposition, so they take dot products along the depth instead.
#include <numeric>

#include "quant_gemm/cpu/slab.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

constexpr int kStepWords = kStepDepth / 4;
constexpr int kExactSteps = kMostExactDepth / kStepDepth;
constexpr int kMostDotRows = 6;
constexpr int kDepthAhead = 2 * kStepDepth;

// The two ways to multiply. Each makes kParts operands of a word of four weights, and stores a row's step to match.

// Widens both sides to 16 bits, because x86's older product of bytes saturates. Shifts take a word apart into its even
// positions and its odd ones.
struct Widening {
  static constexpr int kParts = 2;

  struct Step {
    int32_t words[kParts][kStepWords];
    static constexpr int32_t correction = 0;
  };

  LIGHTOP_INLINE static Ints operand(Ints bytes, int part) { return part == 0 ? even_bytes(bytes) : odd_bytes(bytes); }
  LIGHTOP_INLINE static void add(Ints& sum, Ints weights, Ints values) {
    add_in_place(sum, dot_of_halves(weights, values));
  }

  static void store_step(const void* values, void* target) {
    for (int word = 0; word < kStepWords; word += kLanes) {
      const Ints bytes = WholeStep{4 * word}.load<Ints>(static_cast<const int8_t*>(values));
      for (int part = 0; part < kParts; ++part) {
        WholeStep{word}.store(static_cast<Step*>(target)->words[part], operand(bytes, part));
      }
    }
  }
};

// Takes one side as unsigned, so the weights gain 128, and each step's correction takes that off again. A sum may wrap
// round before it is corrected.
struct Vnni {
  static constexpr int kParts = 1;

  struct alignas(Ints) Step {
    int32_t words[kParts][kStepWords];
    int32_t correction;
  };

  LIGHTOP_INLINE static Ints operand(Ints bytes, int) { return (Ints)((Words)bytes ^ 0x80808080); }
  LIGHTOP_INLINE static void add(Ints& sum, Ints weights, Ints values) { add_dot_of_bytes(sum, weights, values); }

  static void store_step(const void* values, void* target) {
    Step& step = *static_cast<Step*>(target);
    const int8_t* bytes = static_cast<const int8_t*>(values);
    std::memcpy(step.words, bytes, kStepDepth);
    step.correction = -128 * std::accumulate(bytes, bytes + kStepDepth, 0);
  }
};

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

template <class Way>
struct ByChannel {
  static constexpr int kTileRows = 12 / kPairVectors;

  struct Weights {
    explicit Weights(const Patch& patch) {
      StepWords words;
      patch.along == 1 ? load_consecutive_depth(patch, words) : load_strided_depth(patch, words);
      for (int word = 0; word < kStepWords; ++word) {
        for (int v = 0; v < kSlabVectors; ++v) {
          for (int part = 0; part < Way::kParts; ++part) operands[part][word][v] = Way::operand(words[word][v], part);
        }
      }
    }

    StepWords operands[Way::kParts];
  };

  template <int kRows>
  [[gnu::flatten]] static void multiply(const Weights& weights, const typename Way::Step* rows, Totals* totals) {
    for (int first = 0; first < kSlabVectors; first += kPairVectors) {
      Ints sums[kRows][kPairVectors];
      unrolled<kRows>([&](auto r) {
        unrolled<kPairVectors>([&](auto v) { sums[r][v] = totals[r][first + v] + rows[r].correction; });
      });
      for (int part = 0; part < Way::kParts; ++part) {
        for (int word = 0; word < kStepWords; ++word) {
          Ints factors[kPairVectors];
          unrolled<kPairVectors>([&](auto v) { factors[v] = weights.operands[part][word][first + v]; });
          unrolled<kRows>([&](auto r) {
            const Ints values = splat_word(rows[r].words[part] + word);
            unrolled<kPairVectors>([&](auto v) { Way::add(sums[r][v], factors[v], values); });
          });
        }
      }
      unrolled<kRows>([&](auto r) { unrolled<kPairVectors>([&](auto v) { totals[r][first + v] = sums[r][v]; }); });
    }
  }
};

// For a whole slab with consecutive depth, and whole steps.
template <class Way, int kRows>
[[gnu::flatten]] void add_dot_products(const int8_t* weights, int64_t pitch, const typename Way::Step* rows,
                                       int64_t steps, Totals* totals) {
  constexpr int kChannels = kRows == 1 ? 4 : kRows <= 3 || Way::kParts == 1 ? 2 : 1;
  uint32_t corrections[kRows] = {};
  for (int64_t step = 0; step < steps; ++step) {
    for (int r = 0; r < kRows; ++r) corrections[r] += rows[step * kRows + r].correction;
  }
  for (int first = 0; first < kSlabChannels; first += kChannels, weights += kChannels * pitch) {
    Ints sums[kRows][kChannels] = {};
    for (int64_t step = 0; step < steps; ++step) {
      for (int at = 0; at < kStepDepth; at += sizeof(Ints)) {
        unrolled<kChannels>([&](auto c) {
          const auto* values = opaque(rows + step * kRows);  // or GCC would keep the rows in registers, and spill
          const int64_t offset = c() * pitch + step * kStepDepth + at;
          if (at % kLineBytes == 0) fetch_ahead(weights, offset + kChannels * pitch);
          const Ints bytes = WholeStep{offset}.load<Ints>(weights);
          unrolled<Way::kParts>([&](auto part) {
            const Ints factors = Way::operand(bytes, part);
            unrolled<kRows>(
                [&](auto r) { Way::add(sums[r][c], factors, WholeStep{at / 4}.load<Ints>(values[r].words[part])); });
          });
        });
      }
    }
    unrolled<kRows>([&](auto r) {
      unrolled<kChannels>([&](auto c) {
        const auto sum = static_cast<int32_t>(sum_of_lanes((Words)sums[r][c]) + corrections[r]);
        totals[r][(first + c) / kLanes][(first + c) % kLanes] += sum;
      });
    });
  }
}

template <class Way>
void multiply(const Matrix& matrix, int64_t slab, const void* block, int rows, SlabSums& sums) {
  const auto* values = static_cast<const typename Way::Step*>(block);
  const bool takes_dots =
      rows <= kMostDotRows && matrix.depth_stride == 1 && (slab + 1) * kSlabChannels <= matrix.channels;
  const RowTiles<ByChannel<Way>> tiles(rows);
  sum_in_parts<Ints>(matrix, slab, rows, kExactSteps, sums, [&](int64_t step, int64_t end, Totals* totals) {
    if (takes_dots) {
      const int64_t steps = std::min(end, matrix.depth / kStepDepth) - step;
      with_constant<1, 2, 3, 4, 5, 6>(rows, [&](auto count) {
        add_dot_products<Way, count()>(Patch(matrix, slab, step).first, matrix.channel_stride, values + step * rows,
                                       steps, totals);
      });
      step += steps;
    }
    for (; step < end; ++step) {
      tiles.multiply(typename ByChannel<Way>::Weights(Patch(matrix, slab, step)), values + step * rows, totals);
    }
  });
}

template <class Way>
constexpr Form kFormOf{sizeof(typename Way::Step), Way::store_step, multiply<Way>};

}  // namespace

const Form kW8A8 = kFormOf<Widening>, kW8A8Vnni = kFormOf<std::conditional_t<kBuildsVnni, Vnni, Widening>>;

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
