// The builds of the resident kernels. What changes the registers is fixed at compile time; the lesser
// options are uniform branches.
#pragma once

#include <type_traits>

#include "gpu/dropout.cuh"
#include "gpu/launch.cuh"
#include "row_norm/problem.cuh"

namespace lightop::gpu {

enum class Form {
  kPlain,    // perhaps with droppath
  kDropout,  // of x alone
  kAdd,      // a residual, perhaps with an input bias and dropout
};

template <Dtype kDtype, int kShareIndex, Form kWhichForm, bool kIsRagged, bool kSubtractsMean>
struct ResidentConfig {
  static constexpr RowShare kShare = kDtype == kMixedDtypes ? kMixedShare : kUniformShares[kShareIndex];
  static constexpr bool kAdds = kWhichForm == Form::kAdd;
  static constexpr bool kRagged = kIsRagged;
  static constexpr bool kCentered = kSubtractsMean;

  LIGHTOP_DEVICE static Dtype dtype(const Matrix& matrix) { return kDtype == kMixedDtypes ? matrix.dtype : kDtype; }
  LIGHTOP_DEVICE static bool drops_elements(const RowNormMasks& masks) {
    return kWhichForm == Form::kDropout || (kAdds && masks.drops_elements);
  }
  LIGHTOP_DEVICE static bool drops_samples(const RowNormMasks& masks) {
    return kWhichForm == Form::kPlain && kCentered && masks.drops_samples;
  }
};

// The dropout masks of a thread's chunks of one row.
template <class Group, int kSize, int kChunks>
LIGHTOP_DEVICE void make_masks(const Group& group, int step, const RowNormMasks& masks, int width, uint64_t seed,
                               MaskChunk<kSize> (&result)[kChunks]) {
  uint64_t shard_offset = 0;
  if (masks.global.is_shard) {
    shard_offset = (masks.global.first_element(group.row(step)) - int64_t{group.row(step)} * width) / kSize;
  }
  unrolled<kChunks>(
      [&](int c) { result[c] = aligned_mask<kSize>(shard_offset + group.dense_position(step, c), seed); });
}

// Calls body(std::integral_constant) with whichever of the options equals `value`.
template <auto... kOptions, class Value, class Body>
void with_constant(Value value, Body body) {
  ((value == kOptions ? body(std::integral_constant<Value, kOptions>{}) : void()), ...);
}

// Calls body(Config{}, grid) with the build that suits the plan.
template <Dtype kDtype, bool kIsForward, class Body>
void with_resident_config(const RowPlan& plan, Form form, bool centered, Body body) {
  const Grid grid{dim3(plan.cluster_size, plan.clusters), dim3(plan.group_threads, plan.groups), plan.ring_bytes,
                  plan.cluster_size};
  int share_index = 0;
  while (kUniformShares[share_index].elements != plan.share.elements) ++share_index;
  with_constant<0, 1, 2>(share_index, [&](auto share) {
    with_constant<Form::kPlain, Form::kDropout, Form::kAdd>(form, [&](auto form) {
      constexpr int kShareIndex = decltype(share)::value;
      constexpr Form kForm = decltype(form)::value;
      constexpr int kShares = kDtype == kMixedDtypes ? 1 : uniform_share_count(kIsForward && kForm != Form::kAdd);
      with_constant<false, true>(plan.ragged(), [&](auto ragged) {
        [[maybe_unused]] constexpr bool kRagged = decltype(ragged)::value;
        with_constant<false, true>(centered, [&](auto centered) {
          if constexpr (kShareIndex < kShares) {
            body(ResidentConfig<kDtype, kShareIndex, kForm, kRagged, decltype(centered)::value>{}, grid);
          }
        });
      });
    });
  });
}

}  // namespace lightop::gpu
