// A block of float32 rows times a slab of 4-bit weights. A weight less its zero point is formed exactly, so the zero
// point cannot cancel against the sum.
//
//   by depth    Up to four rows. Lanes run along a channel's line as it lies in memory, and nibbles are expanded in
//               registers. That takes two instructions for each multiply-add of a single row, which AVX-512 runs about
//               as fast as one core reads memory.
//   by channel  More rows. A step is transposed and expanded once, into the first-level cache, and a tile of sums with
//               a channel in each lane then meets one broadcast value of each row after another.
#include "quant_gemm/cpu/float_tiles.h"
#include "quant_gemm/cpu/four_bit_slab.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

using Step = FloatStep;

constexpr int kWordNibbles = 8, kLineVectors = kLineWords / kLanes;

// A row's step is in the order in which a line's nibbles come out of vectors of its words.
constexpr int place_of(int word, int nibble) {
  return (word / kLanes * kWordNibbles + nibble) * kLanes + word % kLanes;
}

void store_step(const void* values, void* target) {
  for (int word = 0; word < kLineWords; ++word) {
    for (int nibble = 0; nibble < kWordNibbles; ++nibble) {
      const int position = position_of_nibble(word, nibble);
      static_cast<Step*>(target)->values[place_of(word, nibble)] = static_cast<const float*>(values)[position];
    }
  }
}

// Turns nibbles into floats without shifting each into place. One mask leaves a nibble where it is, and gives it the
// exponent that makes its lowest bit worth 1. Subtracting the power of two that this adds takes the zero point too.
class Expander {
 public:
  // The order in which to take a word's nibbles. Those at the same place of its two halves share a constant.
  static constexpr int nibble_at(int turn) { return turn / 2 + turn % 2 * kPlaces; }

  LIGHTOP_INLINE void load(Words words) {
    // Opaque, or GCC would mask first, and set each exponent apart.
    halves_[0] = opaque_vector(words | kWholeExponent), halves_[1] = opaque_vector(words >> 16 | kWholeExponent);
  }

  LIGHTOP_INLINE Vec weights(int nibble, Vec zeros) const {
    const uint32_t shift = nibble % kPlaces * 4, exponent = (127 + 23 - shift) << 23;
    return (Vec)(halves_[nibble / kPlaces] & (exponent | 15 << shift)) - (zeros + (Vec)(Words{} + exponent));
  }

 private:
  static constexpr int kPlaces = kWordNibbles / 2;
  static constexpr uint32_t kWholeExponent = 0xFF << 23;

  Words halves_[2];
};

// A value for each channel of a step, in each lane of a line: that of the lane's group.
template <bool kHasOneGroup>
class LaneValues {
 public:
  // of_group(group, v) has a channel in each lane.
  template <class OfGroup>
  LIGHTOP_INLINE LaneValues(const FourBitSlab& slab, OfGroup of_group) {
    for (int v = 0; v < kSlabVectors; ++v) {
      if constexpr (kHasOneGroup) {
        WholeStep{v * kLanes}.store(values_, of_group(0, v));
      } else {
        const auto run = [&](int index) { return (Ints)of_group(slab.group_of(index), v); };
        transpose_quads(run(0), run(1), run(2), run(3),
                        [&](int at, Ints quads) { WholeStep{(v * 4 + at) * kLanes}.store(values_, quads); });
      }
    }
  }

  LIGHTOP_INLINE Vec operator[](unsigned channel) const {
    if constexpr (kHasOneGroup) return splat(opaque(values_)[channel]);  // or GCC would shuffle, where a load is free
    return (Vec)splat_quad(opaque(values_),
                           channel / kLanes * kLanes + channel % 4 * (kLanes / 4) + channel % kLanes / 4);
  }

 private:
  alignas(Vec) float values_[kSlabChannels * (kHasOneGroup ? 1 : kStepRuns)];
};

constexpr int kMostRowsByDepth = 4;

// Sums of a step of kChannels lines and kRows rows, whose lanes are still to be added.
template <int kRows, int kChannels>
LIGHTOP_INLINE void multiply_lines(const int8_t* lines, const Vec (&zeros)[kChannels], const Step* rows,
                                   Vec (&sums)[kRows][kChannels]) {
#pragma GCC unroll 4
  for (int word = 0; word < kLineWords; word += kLanes) {
    Expander expanders[kChannels];
#pragma GCC unroll 4
    for (int c = 0; c < kChannels; ++c) expanders[c].load(WholeStep{c * kLineBytes + 4 * word}.load<Words>(lines));
#pragma GCC unroll 32
    for (int turn = 0; turn < kWordNibbles * kChannels; ++turn) {
      const int nibble = Expander::nibble_at(turn / kChannels), c = turn % kChannels;
      const Vec factors = expanders[c].weights(nibble, zeros[c]);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const Vec row = WholeStep{place_of(word, nibble)}.load(rows[r].values);
        sums[r][c] = opaque_vector(word == 0 && nibble == 0 ? factors * row : sums[r][c] + factors * row);
      }
    }
  }
}

template <int kRows, bool kHasOneGroup, bool kHasZeroPoints>
[[gnu::flatten]] void add_by_depth(FourBitSlab& slab, int64_t step, int64_t end, const Step* block,
                                   Vec (*totals)[kSlabChannels]) {
  // Several channels take turns, or the sums would wait on their own latency.
  constexpr int kChannels = std::max((kLanes == 16 ? 4 : 2) / kRows, 1);
  for (; step < end; ++step) {
    const int8_t* lines = slab.load(step);
    const LaneValues<kHasOneGroup> scales(slab, [&](int group, int v) { return slab.scales[group][v]; });
    const LaneValues<kHasOneGroup> zero_points(
        slab, [&](int group, int v) { return __builtin_convertvector(slab.zeros[group][v], Vec); });
    for (unsigned first = 0; first < kSlabChannels; first += kChannels) {
      Vec sums[kRows][kChannels], zeros[kChannels];
      unrolled<kChannels>([&](auto c) {
        FourBitSlab::fetch_later_line(lines, first + c);
        zeros[c] = kHasZeroPoints ? zero_points[first + c] : splat(kNibbleOffset);
      });
      // Opaque, or GCC would copy the rows to the stack.
      multiply_lines(lines + first * kLineBytes, zeros, opaque(block + step * kRows), sums);
      unrolled<kChannels>([&](auto c) {
        const Vec scale = scales[first + c];
        unrolled<kRows>([&](auto r) { totals[r][first + c] += scale * sums[r][c]; });
      });
    }
  }
}

struct ByChannel : FloatTiles {
  struct Weights : ExpandedStep {
    LIGHTOP_INLINE Weights(FourBitSlab& slab, int64_t step) {
      Ints words[kLineWords][kSlabVectors];
      slab.load_transposed(step, words);
      for (int run = 0; run < kStepRuns; ++run) {
        for (int v = 0; v < kSlabVectors; ++v) {
          const Vec zeros = __builtin_convertvector(slab.zeros[slab.group_of(run)][v], Vec);
          const Vec scale = slab.scales[slab.group_of(run)][v];
          for (int word = run; word < kLineWords; word += kStepRuns) {
            Expander expander;
            expander.load((Words)words[word][v]);
            unrolled<kWordNibbles>(
                [&](auto nibble) { scaled[place_of(word, nibble)][v] = expander.weights(nibble, zeros) * scale; });
          }
        }
      }
    }
  };
};

[[gnu::flatten]] void add_by_channel(FourBitSlab& slab, int64_t step, int64_t end, const Step* block, int rows,
                                     ByChannel::Totals* totals) {
  const RowTiles<ByChannel> tiles(rows);
  for (; step < end; ++step) tiles.multiply(ByChannel::Weights(slab, step), block + step * rows, totals);
}

void multiply(const Matrix& matrix, int64_t index, const void* block, int rows, SlabSums& sums) {
  const Step* values = static_cast<const Step*>(block);
  FourBitSlab slab(matrix, index);
  sum_in_parts<Vec>(matrix, index, rows, kExactSteps, sums, [&](int64_t first, int64_t end, ByChannel::Totals* totals) {
    if (rows > kMostRowsByDepth) return add_by_channel(slab, first, end, values, rows, totals);
    Vec by_lane[kMostRowsByDepth][kSlabChannels];
    std::memset(by_lane, 0, rows * sizeof by_lane[0]);
    with_constant<1, 2, 3, 4>(rows, [&](auto count) {
      with_constant<false, true>(slab.groups() == 1, [&](auto has_one_group) {
        with_constant<false, true>(slab.has_zero_points(), [&](auto has_zero_points) {
          add_by_depth<count(), has_one_group(), has_zero_points()>(slab, first, end, values, by_lane);
        });
      });
    });
    for (int row = 0; row < rows; ++row) {
      for (int channel = 0; channel < kSlabChannels; ++channel) {
        totals[row][channel / kLanes][channel % kLanes] = sum_of_lanes(by_lane[row][channel]);
      }
    }
  });
}

}  // namespace

const Form kW4A16{sizeof(Step), store_step, multiply};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
