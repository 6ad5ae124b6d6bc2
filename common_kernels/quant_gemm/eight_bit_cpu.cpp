// A block of int8 rows times a slab of 8-bit weights, with exact sums.
//
// Both are widened to 16 bits, because x86's product of bytes saturates. Weights are read where they lie, a step at a
// time, and transposed so that each lane holds a channel: a tile of sums then stays in registers, and meets one
// broadcast pair of each row's values after another.
#include "quant_gemm/slab.h"

namespace lightop::LIGHTOP_ISA {
namespace {

constexpr int kStepWords = kStepDepth / 4;
constexpr int kTileVectors = std::min(kSlabVectors, 2), kTileRows = kLanes == 16 ? 12 : 5;

// The even positions, then the odd ones, which is how shifts take a word of weights apart.
struct Step {
  int16_t even[kStepDepth / 2], odd[kStepDepth / 2];
};

void store_step(const void* values, void* target) {
  Step& step = *static_cast<Step*>(target);
  for (int at = 0; at < kStepDepth; at += sizeof(Ints)) {
    const Ints bytes = WholeStep{at}.load<Ints>(static_cast<const int8_t*>(values));
    WholeStep{at / 2}.store(step.even, even_bytes(bytes));
    WholeStep{at / 2}.store(step.odd, odd_bytes(bytes));
  }
}

using StepWords = Ints[kStepWords][kSlabVectors];

// Reads nothing beyond the matrix.
void load_step(const Matrix& matrix, int64_t slab, int64_t step, StepWords& words) {
  const int64_t across = matrix.channel_stride, along = matrix.depth_stride;
  const int64_t channels = std::min<int64_t>(kSlabChannels, matrix.channels - slab * kSlabChannels);
  const int64_t depth = std::min<int64_t>(kStepDepth, matrix.depth - step * kStepDepth);
  const int8_t* first = matrix.values + slab * kSlabChannels * across + step * kStepDepth * along;
  const bool is_whole = channels == kSlabChannels && depth == kStepDepth;
  if (is_whole && along == 1) {
    for (int line = 0; line < kStepDepth / kLineBytes; ++line) {
      transpose_lines(first + line * kLineBytes, across, words + line * kLineWords);
    }
    return;
  }
  std::memset(words, 0, sizeof words);
  auto* bytes = reinterpret_cast<int8_t (*)[kSlabChannels][4]>(words);
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t at = 0; at < depth; ++at) bytes[at / 4][channel][at % 4] = first[channel * across + at * along];
  }
}

template <int kRows>
[[gnu::flatten]] void multiply_tile(const StepWords& words, const Step* rows, Ints (*totals)[kSlabVectors]) {
  for (int first = 0; first < kSlabVectors; first += kTileVectors) {
    Ints sums[kRows][kTileVectors];
    unrolled<kRows>([&](auto r) { unrolled<kTileVectors>([&](auto v) { sums[r][v] = totals[r][first + v]; }); });
    for (int word = 0; word < kStepWords; ++word) {
      unrolled<2>([&](auto is_odd) {
        Ints weights[kTileVectors];
        unrolled<kTileVectors>(
            [&](auto v) { weights[v] = (is_odd() ? odd_bytes : even_bytes)(words[word][first + v]); });
        unrolled<kRows>([&](auto r) {
          const Ints pair = splat_word((is_odd() ? rows[r].odd : rows[r].even) + 2 * word);
          unrolled<kTileVectors>([&](auto v) { sums[r][v] += dot_of_halves(weights[v], pair); });
        });
      });
    }
    unrolled<kRows>([&](auto r) { unrolled<kTileVectors>([&](auto v) { totals[r][first + v] = sums[r][v]; }); });
  }
}

void multiply(const Matrix& matrix, int64_t slab, const void* block, int rows, SlabSums& sums) {
  sum_in_parts<Ints>(
      matrix, slab, rows, kMostExactDepth / kStepDepth, sums, [&](int64_t first, int64_t end, auto* totals) {
        for (int64_t step = first; step < end; ++step) {
          StepWords words;
          load_step(matrix, slab, step, words);
          const Step* values = static_cast<const Step*>(block) + step * rows;
          for_each_row_tile<kTileRows>(
              rows, [&](int row, auto size) { multiply_tile<size()>(words, values + row, totals + row); });
        }
      });
}

}  // namespace

const Form kW8A8{sizeof(Step), store_step, multiply};

}  // namespace lightop::LIGHTOP_ISA
