// The builds of the resident kernels. What changes the registers is fixed at compile time; the lesser
// options are uniform branches.
#pragma once

#include "gpu/resident_rows.cuh"
#include "row_norm/gpu/problem.cuh"

namespace lightop::row_norm::gpu {

enum class Form {
  kPlain,    // perhaps with droppath
  kDropout,  // of x alone
  kAdd,      // a residual, perhaps with an input bias and dropout
};

template <Dtype kDtype, int kShareIndex, Form kWhichForm, bool kIsRagged, bool kSubtractsMean>
struct ResidentConfig : DtypeBuild<kDtype> {
  static constexpr RowShare kShare = kDtype == kMixedDtypes ? kMixedShare : kUniformShares[kShareIndex];
  static constexpr bool kAdds = kWhichForm == Form::kAdd;
  static constexpr bool kRagged = kIsRagged;
  static constexpr bool kCentered = kSubtractsMean;

  LIGHTOP_DEVICE static bool drops_elements(const Masks& masks) {
    return kWhichForm == Form::kDropout || (kAdds && masks.drops_elements);
  }
  LIGHTOP_DEVICE static bool drops_samples(const Masks& masks) {
    return kWhichForm == Form::kPlain && kCentered && masks.drops_samples;
  }
};

// Calls body(Config{}, grid) with the build that suits the plan.
template <Dtype kDtype, bool kIsForward, class Body>
void with_resident_config(const RowPlan& plan, Form form, bool centered, Body body) {
  const Grid grid = grid_for(plan);
  with_constant<0, 1, 2>(plan.share_index, [&](auto share) {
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

}  // namespace lightop::row_norm::gpu
