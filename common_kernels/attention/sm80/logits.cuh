// A patch's logits and dropout mask, which all three tiled kernels make alike.
#pragma once

#include "attention/sm80/corner.cuh"
#include "gpu/dropout.cuh"

namespace lightop::attention::gpu {

constexpr int kLanesPerRow = kPatch / kChunk;

// The calls that a kernel is built for. One that is short of registers leaves out the code for the others.
enum class Calls { kAll, kWithoutBias, kOfWholeChunks };

// A lane's 11 diagonals, and one more to make whole float4s.
constexpr int kLaneDiagonals = 12;
LIGHTOP_DEVICE int first_lane_diagonal() { return first_lane_key() - first_lane_query() + kPatch - kLaneRows; }
LIGHTOP_DEVICE constexpr int diagonal_of(int row, int column) { return column - row + kLaneRows - 1; }

static __device__ __noinline__ ElementSet unmasked_among(ElementSet keys, const char* mask, int64_t column_bytes) {
  if (keys == kAllElements<kChunk> && column_bytes == 1 && is_aligned(mask, kChunk)) {
    const uint2 bytes = *reinterpret_cast<const uint2*>(mask);
    if ((bytes.x | bytes.y) == 0) return keys;
  }
  ElementSet hidden = 0;
  unrolled<kChunk>([&](int i) { hidden |= (keys >> i & 1 && mask[i * column_bytes]) << i; });
  return keys & ~hidden;
}

// Which of a lane's elements of a patch neither the band nor the mask hides.
class SeenKeys {
 public:
  LIGHTOP_DEVICE SeenKeys(const Corner& corner, const AttentionPlan& plan) {
    if (!plan.masked_out && corner.sees_all_keys(plan)) return;
    const Band band = plan.band(corner.span);
    ElementSet unmasked = kAllElements<kChunk>;
    rows_ = 0;
    unrolled<kLaneRows>([&](int row) {
      const HeadRows& mask = plan.masked_out;
      if (mask && (row == 0 || mask.row_bytes != 0)) {
        unmasked = unmasked_among(corner.existing_keys(row, plan), corner.lane_address(mask) + row * mask.row_bytes,
                                  mask.column_bytes);
      }
      auto before = [&](int key) { return elements_within<kChunk>(corner.lane_key(), key); };
      const int query = corner.lane_query() + row;
      rows_ |= (unmasked & before(band.end_key(query)) & ~before(band.first_key(query))) << kChunk * row;
    });
  }

  LIGHTOP_DEVICE bool any_in_patch() const { return in_any_lane(rows_ != 0); }

  LIGHTOP_DEVICE void hide_others(Patch& logits) const {
    if (rows_ == kAll) return;
    logits.for_each([&](int row, int column, float& z) { z = rows_ >> (kChunk * row + column) & 1 ? z : -INFINITY; });
  }

 private:
  static constexpr uint32_t kAll = ~0u;
  static_assert(kLaneRows * kChunk == 32);

  uint32_t rows_ = kAll;  // a byte for each
};

template <Dtype kDtype, int kDepth, Calls kCalls = Calls::kAll>
LIGHTOP_DEVICE Patch logits_of(const Corner& corner, SeenKeys seen, uint32_t query_band, uint32_t key_band,
                               const AttentionPlan& plan) {
  constexpr bool kMayHaveBias = kCalls != Calls::kWithoutBias;
  // The usual bias is on its way while the tensor cores work.
  const bool loads_early = kMayHaveBias && (plan.bias_is_padded || (plan.bias_is_aligned && corner.is_inside(plan)));
  RawChunk<kChunk> early[kLaneRows];
  if (loads_early) {
    const char* first = plan.bias.address(corner.sample, corner.head, corner.lane_query()) + 2 * corner.lane_key();
    unrolled<kLaneRows>([&](int row) { early[row] = load_whole<kChunk>(first + row * plan.bias.row_bytes, kDtype); });
  }
  Patch logits = Bands<kDtype, kDepth>::dot_rows(query_band, key_band);
  if (plan.softcap) logits.for_each([&](int, int, float& product) { product = squashed(product, plan); });

  auto add_bias = [&](int row, const Chunk<kChunk>& bias) {
    unrolled<kChunk>(
        [&](int column) { logits(row, column) = fmaf(logits(row, column), outer_scale(plan), bias[column]); });
  };
  if (loads_early) {
    unrolled<kLaneRows>([&](int row) { add_bias(row, unpack(early[row], kDtype)); });
  } else if (const HeadRows& bias = plan.bias; kMayHaveBias && bias) {
    unrolled<kLaneRows>([&](int row) {
      add_bias(row, load_any_chunk(corner.lane_address(bias) + row * bias.row_bytes, bias.column_bytes, bias.dtype,
                                   corner.existing_keys(row, plan)));
    });
  }
  const float scale = plan.bias ? 1 : outer_scale(plan);
  if (plan.relative_bias) {
    const float* table = plan.relative_table + corner.head * plan.table_width();
    const auto diagonals = load_floats<kLaneDiagonals>(table + corner.first_diagonal(plan) + first_lane_diagonal());
    logits.for_each(
        [&](int row, int column, float& logit) { logit = fmaf(logit, scale, diagonals[diagonal_of(row, column)]); });
  } else if (scale != 1) {
    logits.for_each([&](int, int, float& logit) { logit *= scale; });
  }
  seen.hide_others(logits);
  return logits;
}

// Which of the lane's elements are kept, a byte for each row, where rows do not begin on Philox's blocks.
//
// A row of a patch then touches five blocks. Each of its four lanes makes the one that it ends in and hands it on, and
// they take a row each for the foremost.
LIGHTOP_DEVICE uint32_t kept_across_blocks(uint64_t first, uint64_t seed, const AttentionPlan& plan) {
  static_assert(kLaneRows == kLanesPerRow);
  auto kept_in_block_of = [&](uint64_t element) {
    const MaskChunk<kChunk> mask = aligned_mask<kChunk>(element / kChunk, seed);
    uint32_t kept = 0;
    unrolled<kChunk>([&](int i) { kept |= mask.keeps(i, plan.dropout) << i; });
    return kept;
  };
  const uint32_t keys = plan.keys, place = lane_id() % kLanesPerRow;
  uint32_t next = 0;
  unrolled<kLaneRows>([&](int row) { next |= kept_in_block_of(first + kChunk + row * keys) << kChunk * row; });
  uint32_t foremost = kept_in_block_of(first - first_lane_key() + place * keys) << kChunk * place;
  sum_over_lanes(kLanesPerRow, foremost);
  const uint32_t handed = __float_as_uint(from_previous_lane(kLanesPerRow, __uint_as_float(next)));
  const uint32_t own = place == 0 ? foremost : handed;
  uint32_t kept = 0;
  unrolled<kLaneRows>([&](int row) {
    const uint32_t both = (own >> kChunk * row & 0xFF) | (next >> kChunk * row & 0xFF) << kChunk;
    kept |= (both >> (static_cast<uint32_t>(first) + row * keys) % kChunk & 0xFF) << kChunk * row;
  });
  return kept;
}

// Calls drop(row, column) for each element that dropout zeroes. It must be cheap enough to be predicated.
template <Calls kCalls = Calls::kAll, class Drop>
LIGHTOP_DEVICE void for_each_dropped(const Corner& corner, uint64_t seed, const AttentionPlan& plan, Drop drop) {
  if (!plan.dropout.active) return;
  const int token = corner.span.first_query + corner.lane_query();
  const uint64_t first = plan.mask_index(corner.sample, corner.head, token) + corner.lane_key();
  if (kCalls == Calls::kOfWholeChunks || plan.keys % kChunk == 0) {
    const uint32_t row_blocks = plan.keys / kChunk;
    unrolled<kLaneRows>([&](int row) {
      const MaskChunk<kChunk> mask = aligned_mask<kChunk>(first / kChunk + row * row_blocks, seed);
      unrolled<kChunk>([&](int column) {
        if (!mask.keeps(column, plan.dropout)) drop(row, column);
      });
    });
  } else {
    const uint32_t kept = kept_across_blocks(first, seed, plan);
    unrolled<kLaneRows * kChunk>([&](int i) {
      if (!(kept >> i & 1)) drop(i / kChunk, i % kChunk);
    });
  }
}

// A patch as backward makes it again.
template <Dtype kDtype, int kDepth, Calls kCalls = Calls::kAll>
struct RecalledPatch {
  LIGHTOP_DEVICE RecalledPatch(const Corner& corner, SeenKeys seen, uint32_t q, uint32_t k, uint64_t seed,
                               const AttentionBackwardPlan& plan) {
    probabilities = logits_of<kDtype, kDepth, kCalls>(corner, seen, q, k, plan);
    const QueryFacts* stored = plan.facts_of(corner.sample, corner.head, corner.span.first_query, corner.lane_query());
    unrolled<kLaneRows>([&](int row) { facts[row] = stored[row]; });
    probabilities.for_each(
        [&](int row, int, float& value) { value = exp_below(value, facts[row].peak, facts[row].log2_share); });
    for_each_dropped<kCalls>(corner, seed, plan,
                             [&](int row, int column) { probabilities(row, column) = -probabilities(row, column); });
  }

  // Without dropout's scale.
  LIGHTOP_DEVICE PackedPatch kept_probabilities() {
    return PackedPatch::of(kDtype, [&](int row, int column) { return kept(row, column); });
  }

  LIGHTOP_DEVICE Patch grad_logits(uint32_t grad_y, uint32_t v, const AttentionPlan& plan) {
    Patch grads = Bands<kDtype, kDepth>::dot_rows(grad_y, v);
    grads.for_each([&](int row, int column, float& grad) {
      const float probability = probabilities(row, column), mean = facts[row].mean_grad;
      grad = fabsf(probability) * (probability < 0 ? -mean : fmaf(grad, plan.dropout.kept_scale, -mean));
    });
    return grads;
  }

 private:
  LIGHTOP_DEVICE float kept(int row, int column) {
    return probabilities(row, column) < 0 ? 0 : probabilities(row, column);
  }

  QueryFacts facts[kLaneRows];
  Patch probabilities;  // negated where dropped, which spares registers for the mask
};

// Turns the logits' gradient into the scores'. Making the products again leaves calls without a cap their registers.
template <Dtype kDtype, int kDepth>
LIGHTOP_DEVICE void pass_through_cap(Patch& grads, uint32_t q, uint32_t k, const AttentionPlan& plan) {
  Patch products = Bands<kDtype, kDepth>::dot_rows(q, k);
  grads.for_each([&](int row, int column, float& grad) {
    const float share = squashed(products(row, column), plan);
    grad *= fmaf(-share, share, 1);
  });
}

}  // namespace lightop::attention::gpu
