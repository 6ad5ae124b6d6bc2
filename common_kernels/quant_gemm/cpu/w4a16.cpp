// A block of float32 rows times a slab of 4-bit weights. A weight less its zero point is formed exactly, so the zero
// point cannot cancel against the sum.
//
//   by depth    Up to four rows. Lanes run along a channel's line as it lies in memory, and nibbles are expanded in
//               registers. That takes two instructions for each multiply-add of a single row, and bounds its speed.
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
  LIGHTOP_INLINE explicit Expander(Vec zeros) {
    unrolled<kPlaces>([&](auto place) { offsets_[place] = zeros + (Vec)(Words{} + exponent(place)); });
  }

  // Calls body(nibble, weights), with the nibble's number as a constant.
  template <class Body>
  LIGHTOP_INLINE void for_each_nibble(Words words, Body body) const {
    unrolled<kWordNibbles / kPlaces>([&](auto part) {
      // Or GCC would mask first, and set each exponent apart.
      const Words bits = opaque_vector(words >> 4 * kPlaces * part() | kWholeExponent);
      unrolled<kPlaces>([&](auto place) {
        const Vec weights = (Vec)(bits & (exponent(place) | 15 << 4 * place())) - offsets_[place];
        body(std::integral_constant<int, part() * kPlaces + place()>{}, weights);
      });
    });
  }

 private:
  static constexpr int kPlaces = 4;
  static constexpr uint32_t kWholeExponent = 0xFF << 23;
  static constexpr uint32_t exponent(int place) { return (127 + 23 - 4 * place) << 23; }

  Vec offsets_[kPlaces];
};

struct ByDepth {
  static constexpr int kTileRows = 4;
  using Totals = Vec[kSlabChannels];

  // As transpose_quads leaves them.
  static constexpr auto kChannelOfQuad = [] {
    constexpr int kQuads = kLanes / 4;
    std::array<uint8_t, kSlabChannels> channels{};
    for (int at = 0; at < kSlabChannels; ++at) {
      channels[at] = at / kLanes * kLanes + at % kQuads * 4 + at % kLanes / kQuads;
    }
    return channels;
  }();

  struct Weights {
    LIGHTOP_INLINE Weights(FourBitSlab& slab, int64_t step) : lines(slab.load(step)) {
      for (int v = 0; v < kSlabVectors; ++v) {
        const auto scale = [&](int run) { return (Ints)slab.scales[run][v]; };
        const auto zero = [&](int run) { return (Ints) __builtin_convertvector(slab.zeros[run][v], Vec); };
        transpose_quads(scale(0), scale(1), scale(2), scale(3),
                        [&](int at, Ints quads) { scales[v * 4 + at] = quads; });
        transpose_quads(zero(0), zero(1), zero(2), zero(3), [&](int at, Ints quads) { zeros[v * 4 + at] = quads; });
      }
    }

    const int8_t* lines;
    Ints scales[4 * kSlabVectors], zeros[4 * kSlabVectors];  // a quad of floats for each channel, one for each run
  };

  template <int kRows>
  [[gnu::flatten]] static void multiply(const Weights& weights, const Step* rows, Totals* totals) {
    constexpr int kChains = kRows == 1 ? 4 : kRows == 2 ? 2 : 1;  // or the sums would wait on their own latency
    for (int64_t quad = 0; quad < kSlabChannels; ++quad) {
      const int64_t channel = kChannelOfQuad[quad];
      const Step* values = opaque(rows);  // or GCC would copy the rows to the stack
      const Expander expander((Vec)splat_quad(weights.zeros, quad));
      Vec sums[kRows][kChains];
      unrolled<kLineVectors>([&](auto v) {
        const Words words = WholeStep{channel * kLineBytes + v() * kLanes * 4}.load<Words>(weights.lines);
        expander.for_each_nibble(words, [&](auto nibble, Vec factors) {
          unrolled<kRows>([&](auto r) {
            const Vec row = WholeStep{place_of(v() * kLanes, nibble)}.load(values[r].values);
            Vec& sum = sums[r][nibble() % kChains];
            sum = opaque_vector(v() == 0 && nibble() < kChains ? factors * row : sum + factors * row);
          });
        });
      });
      const Vec scales = (Vec)splat_quad(weights.scales, quad);
      unrolled<kRows>([&](auto r) {
        unrolled<kChains / 2>([&](auto chain) { sums[r][chain] += sums[r][kChains / 2 + chain]; });
        if constexpr (kChains > 2) sums[r][0] += sums[r][1];
        totals[r][channel] += scales * sums[r][0];
      });
    }
  }
};

struct ByChannel : FloatTiles {
  struct Weights : ExpandedStep {
    LIGHTOP_INLINE Weights(FourBitSlab& slab, int64_t step) {
      Ints words[kLineWords][kSlabVectors];
      transpose_lines(slab.load(step), kLineBytes, words);
      for (int run = 0; run < kStepRuns; ++run) {
        for (int v = 0; v < kSlabVectors; ++v) {
          const Expander expander(__builtin_convertvector(slab.zeros[run][v], Vec));
          const Vec scale = slab.scales[run][v];
          for (int word = run; word < kLineWords; word += kStepRuns) {
            expander.for_each_nibble((Words)words[word][v], [&](auto nibble, Vec unscaled) {
              scaled[place_of(word, nibble)][v] = unscaled * scale;
            });
          }
        }
      }
    }
  };
};

template <class Kernel>
[[gnu::flatten]] void add_steps(FourBitSlab& slab, int64_t step, int64_t end, const Step* block, int rows,
                                typename Kernel::Totals* totals) {
  const RowTiles<Kernel> tiles(rows);
  for (; step < end; ++step) tiles.multiply(typename Kernel::Weights(slab, step), block + step * rows, totals);
}

void multiply(const Matrix& matrix, int64_t index, const void* block, int rows, SlabSums& sums) {
  const Step* values = static_cast<const Step*>(block);
  FourBitSlab slab(matrix, index);
  sum_in_parts<Vec>(matrix, index, rows, kExactSteps, sums, [&](int64_t first, int64_t end, ByChannel::Totals* totals) {
    if (rows > ByDepth::kTileRows) return add_steps<ByChannel>(slab, first, end, values, rows, totals);
    ByDepth::Totals by_lane[ByDepth::kTileRows];
    std::memset(by_lane, 0, rows * sizeof by_lane[0]);
    add_steps<ByDepth>(slab, first, end, values, rows, by_lane);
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
