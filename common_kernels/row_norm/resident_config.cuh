// The builds of the resident kernels. What changes the registers or the inner loop is fixed at compile
// time; the optional stages of the fused forms are uniform branches, one for each chunk.
#pragma once

#include <type_traits>

#include "gpu/launch.cuh"
#include "row_norm/problem.cuh"

namespace lightop::gpu {

enum class Form { kPlain, kFused, kFusedRagged };

template <Dtype kDtype, int kElements, Form kForm, bool kSubtractsMean>
struct ResidentConfig {
  static constexpr RowShare kShare{kElements, resident_chunk_size(kDtype)};
  static constexpr bool kFused = kForm != Form::kPlain;
  static constexpr bool kRagged = kForm == Form::kFusedRagged;
  static constexpr bool kCentered = kSubtractsMean;

  LIGHTOP_DEVICE static Dtype dtype(const Matrix& matrix) { return kDtype == kMixedDtypes ? matrix.dtype : kDtype; }
};

// Calls body(Config{}, grid) with the build that suits the plan.
template <Dtype kDtype, class Body>
void with_resident_config(const RowPlan& plan, bool fused, bool centered, Body body) {
  const Grid grid{plan.clusters * plan.cluster_size, plan.groups * plan.group_threads, plan.stages * plan.stage_bytes,
                  plan.cluster_size};
  auto with_form = [&](auto elements, auto form) {
    constexpr int kElements = decltype(elements)::value;
    constexpr Form kForm = decltype(form)::value;
    if (centered) return body(ResidentConfig<kDtype, kElements, kForm, true>{}, grid);
    return body(ResidentConfig<kDtype, kElements, kForm, false>{}, grid);
  };
  auto with_share = [&](auto elements) {
    if (plan.ragged()) return with_form(elements, std::integral_constant<Form, Form::kFusedRagged>{});
    if (fused) return with_form(elements, std::integral_constant<Form, Form::kFused>{});
    return with_form(elements, std::integral_constant<Form, Form::kPlain>{});
  };
  if constexpr (kDtype != kMixedDtypes) {
    if (plan.share.elements == 24) return with_share(std::integral_constant<int, 24>{});
  }
  with_share(std::integral_constant<int, 16>{});
}

}  // namespace lightop::gpu
