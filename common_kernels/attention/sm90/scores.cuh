// The parts that turn a step's scores into logits and weights. Each is made while the scores are still in flight, and
// each works for either side.
#pragma once

#include "attention/gpu/elements.cuh"
#include "attention/sm90/fragment.cuh"
#include "gpu/sm90/ptx.cuh"

namespace lightop::attention::hopper {

using gpu::kLog2E;

// Below this peak, exp2(score * slope + offset) errs by under 2^-11, and is one instruction shorter than subtracting
// the peak first. Above it that could overflow: frameworks write masks as the lowest finite number.
constexpr float kSmallPeak = 2048;

// Which of a lane's scores the band and the boolean mask leave. It is made only for a step that hides some.
template <class T>
class Visible {
 public:
  LIGHTOP_DEVICE void find(const Job& job, const Task& task, const Step& step, int warp) {
    unrolled<2>([&](int half) {
      const RowPlace<T> place(job, task, lane_row(warp, half));
      const Band& band = task.band;
      bits_[half] = before(min(place.row + band.highest + 1, band.keys) - step.column);
      if (step.has(Step::kCrossesStart)) bits_[half] &= ~before(place.row + band.lowest - step.column);
      if (step.has(Step::kCrossesMask)) bits_[half] &= unmasked(job.mask, task, step, place);
    });
  }

  LIGHTOP_DEVICE bool any_in_warp() const { return in_any_lane(bits_[0] | bits_[1]); }
  LIGHTOP_DEVICE bool all_in_warp() const { return !in_any_lane((bits_[0] & bits_[1]) != before(T::kColumns)); }

  LIGHTOP_DEVICE void hide_others(Fragment<T::kColumns>& scores) const {
    unrolled<2>([&](int half) {
      unrolled<T::kColumns / kQuad>(
          [&](int j) { scores(half, j) = bits_[half] >> j & 1 ? scores(half, j) : -INFINITY; });
    });
  }

 private:
  // The lane's columns that come before this one of the tile.
  LIGHTOP_DEVICE static uint32_t before(int column) {
    const int own = min(max(column, 0), T::kColumns);
    return __funnelshift_lc(~0u, 0, (own >> 3) * 2 + min(max((own & 7) - 2 * lane_in_quad(), 0), 2));
  }

  LIGHTOP_DEVICE static uint32_t unmasked(const PackedMask& mask, const Task& task, const Step& step,
                                          const RowPlace<T>& place) {
    const int64_t matrix = mask.matrix(task.sample, T::kIsKeySide ? step.head : place.head);
    const int64_t patch = (matrix * mask.rows + min(place.row, mask.rows - 1)) * mask.patches_across +
                          (step.column / kPanel & mask.across_bits);
    const uint16_t* own = mask.visible + patch * kQuad + lane_in_quad();
    return __ldg(own) | (T::kColumns > kPanel ? uint32_t{__ldg(own + kQuad)} << 16 : 0);
  }

  uint32_t bits_[2];
};

// Which of a lane's weights dropout keeps. A block of the mask is 8 keys of one query, which no one lane has, so the
// lanes share out the warp's blocks and then swap bits.
template <class T>
class Kept {
 public:
  LIGHTOP_DEVICE void draw(const AttentionPlan& plan, const Step& step, int warp) {
    const uint64_t seed = plan.dropout.seed();
    bits_ = plan.dropout.threshold == 0 ? ~0u : 0;
    if constexpr (T::kIsKeySide) {
      const uint64_t first = step.mask_index + wide_product(2 * lane_id(), plan.keys) + warp * kWarpRows;
      const uint32_t own = __byte_perm(run<2>(first, seed, plan), run<2>(first + plan.keys, seed, plan), 0x5410);
      unrolled<8>([&](int group) {
        bits_ |= (__shfl_sync(kWholeWarp, own, group * kQuad + lane_in_quad()) >> lane_id() / kQuad & 0x01010101)
                 << group;
      });
    } else {
      const uint64_t row = wide_product(lane_row(warp, lane_in_quad() / 2), plan.keys);
      const uint32_t own = run<4>(step.mask_index + row + lane_id() % 2 * 32, seed, plan);
      unrolled<kQuad>([&](int lane) {
        bits_ |= (__shfl_sync(kWholeWarp, own, lane, kQuad) >> 2 * lane_in_quad() & 0x03030303) << 2 * lane;
      });
    }
  }

  // In the order of the bits, which then become predicates a byte at a time.
  LIGHTOP_DEVICE void zero_others(Fragment<kPanel>& weights) const {
    unrolled<32>([&](int bit) {
      const int half = T::kIsKeySide ? bit / 8 % 2 : bit / 4 % 2;
      const int j = T::kIsKeySide ? bit % 8 * 2 + bit / 16 : bit / 2 % 2 * 8 + bit / 8 * 2 + bit % 2;
      weights(half, j) = bits_ >> bit & 1 ? weights(half, j) : 0;
    });
  }

  // For the key side's weights, of which a NaN stays NaN when it is dropped, as in the formula.
  LIGHTOP_DEVICE float times(int half, int j, float weight) const {
    return bits_ >> (j % 2 * 16 + half * 8 + j / 2) & 1 ? weight : weight * 0;
  }

 private:
  // The bits of 8 * kBlocks elements of the mask, from `first` on.
  template <int kBlocks>
  LIGHTOP_DEVICE static uint32_t run(uint64_t first, uint64_t seed, const AttentionPlan& plan) {
    constexpr uint32_t kBothFields = 0x10001;
    const uint32_t dropped = (plan.dropout.threshold - 1) * kBothFields, minus_dropped = __vneg2(dropped);
    // Two fields are compared at once. A block's even elements get bits 0, 2, 4 and 6, and its odd ones 16 further up.
    auto block = [&](int index) {
      const philox::Block fields = philox::block(first / philox::kFields + index, seed);
      uint32_t kept = 0;
      unrolled<4>([&](int i) {
        kept += __viaddmin_u16x2(__vmaxu2(fields.words[i], dropped), minus_dropped, kBothFields) << 2 * i;
      });
      return kept;
    };
    auto in_order = [](uint32_t two_blocks) { return (two_blocks | two_blocks >> 15) & 0xFFFF; };
    uint32_t kept = 0;
    unrolled<kBlocks / 2>(
        [&](int pair) { kept += in_order(block(2 * pair) + (block(2 * pair + 1) << 8)) << 16 * pair; });
    if (plan.keys % philox::kFields == 0) return kept;
    return (kept | uint64_t{in_order(block(kBlocks))} << 8 * kBlocks) >> first % philox::kFields;
  }

  uint32_t bits_;
};

// The soft cap and the biases.
template <class T>
class ScoreChanges {
  using Scores = Fragment<T::kColumns>;

 public:
  // The key side has no registers to hold the diagonals so long.
  LIGHTOP_DEVICE void prefetch(const AttentionPlan& plan, const Step& step, int warp) {
    if (!T::kIsKeySide && plan.relative_table) fetch(plan, step, warp);
  }

  // Returns a positive factor that the results have yet to be multiplied by. A soft cap shows its tanh to `note`.
  template <class Note>
  LIGHTOP_DEVICE float apply(Scores& scores, const AttentionPlan& plan, const Step& step, const char* first_stage,
                             int warp, Note note) {
    float factor = plan.scale;
    if (plan.softcap != 0) {
      scores.for_each([&](int, int, float& score) { score = sm90::fast_tanh(score * plan.scale_under_cap); });
      note(scores);
      factor = plan.softcap;
    }
    if (plan.bias) {
      add_bias(scores, factor, first_stage + T::kBias + warp / kWarpgroupWarps * kPanelBytes, warp % kWarpgroupWarps);
      factor = 1;
    }
    if (plan.relative_table) {
      if (T::kIsKeySide) fetch(plan, step, warp);
      scores.for_each(
          [&](int half, int j, float& score) { score = fmaf(score, factor, diagonals_[j + 2 - 2 * half]); });
      factor = 1;
    }
    if (factor <= 0) {
      scores.for_each([&](int, int, float& score) { score *= factor; });
      factor = 1;
    }
    return factor;
  }

 private:
  static constexpr int kDiagonals = Scores::kLaneColumns + 2;

  // A lane's second row is 8 below its first, so the two share all but a pair of their diagonals.
  LIGHTOP_DEVICE void fetch(const AttentionPlan& plan, const Step& step, int warp) {
    constexpr int kSign = T::kIsKeySide ? -1 : 1;
    const float* origin = plan.relative_table + step.diagonal + kSign * (2 * lane_in_quad() - lane_row(warp, 1));
    unrolled<kDiagonals>([&](int j) { diagonals_[j] = __ldg(origin + kSign * (j / 2 * 8 + j % 2)); });
  }

  // The panel has a row for each query, so the key side reads it transposed.
  LIGHTOP_DEVICE static void add_bias(Scores& scores, float factor, const char* panel, int warp) {
    const int lane = lane_id();
    unrolled<kPanel / kSlice>([&](int slice) {
      const int row = T::kIsKeySide ? slice * kSlice + lane / 16 * 8 + lane % 8 : warp * kWarpRows + lane % 16;
      const int chunk = T::kIsKeySide ? 2 * warp + lane / 8 % 2 : 2 * slice + lane / 16;
      const uint32_t address = __cvta_generic_to_shared(panel) + row * kTileRowBytes + (chunk ^ lane % 8) * 16;
      const uint4 loaded = T::kIsKeySide ? ptx::load_matrices_transposed(address) : ptx::load_matrices(address);
      const uint32_t words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      unrolled<4>([&](int i) {
        const float2 bias = unpack_pair(words[i], T::kDtype);
        float* pair = scores.values + 8 * slice + 2 * i;
        pair[0] = fmaf(pair[0], factor, bias.x), pair[1] = fmaf(pair[1], factor, bias.y);
      });
    });
  }

  float diagonals_[kDiagonals];
};

// All of those, for one step.
template <class T>
struct StepParts {
  LIGHTOP_DEVICE void prepare(const Job& job, const Task& task, const Step& step, int warp) {
    if (step.has(Step::kHidesSome)) visible.find(job, task, step, warp);
    if constexpr (T::kChangesScores) {
      if (job.plan.dropout.active) kept.draw(job.plan, step, warp);
      changes.prefetch(job.plan, step, warp);
    }
  }

  Visible<T> visible;
  ScoreChanges<T> changes;
  Kept<T> kept;
};

}  // namespace lightop::attention::hopper
