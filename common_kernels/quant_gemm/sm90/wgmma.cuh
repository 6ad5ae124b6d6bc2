// CUTLASS's wgmma instructions, on plain arrays and shared addresses: 64 channels by kRows rows, one slice deep.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "quant_gemm/sm80/product.cuh"

namespace lightop::quant_gemm::gpu {

// Names swizzled rows in shared memory. Adding bytes / 16 moves it on.
LIGHTOP_DEVICE uint64_t describe_rows(const char* first) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62, kStrides = uint64_t{kSwizzleBytes / 16} << 32 | 1 << 16;
  constexpr uint32_t kAddressBits = (1 << 18) - 1;  // a cluster's block number lies above them
  return kSwizzled | kStrides | (static_cast<uint32_t>(__cvta_generic_to_shared(first)) & kAddressBits) / 16;
}

template <Form kForm, int kRows>
class Wgmma {
 public:
  // The weights are a description, or for 4-bit forms a lane's four words. Unless `adds`, the sums begin again.
  template <class Weights>
  LIGHTOP_DEVICE static void issue(const Weights& weights, uint64_t rows, Sum<kForm>* sums, bool adds) {
    const auto scale = adds ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero;
    issue(weights, rows, sums, scale, std::make_index_sequence<kRows / 2>{});
  }

  // Keeps the compiler from moving uses of the sums past a wait.
  LIGHTOP_DEVICE static void fence(Sum<kForm>* sums) {
    unrolled<kRows / 2>([&](int i) { cute::warpgroup_fence_operand(sums[i]); });
  }
  LIGHTOP_DEVICE static void fence(uint4& weights) {
    cute::warpgroup_fence_operand(weights.x), cute::warpgroup_fence_operand(weights.y);
    cute::warpgroup_fence_operand(weights.z), cute::warpgroup_fence_operand(weights.w);
  }

 private:
  static constexpr Dtype kDtype = row_dtype(kForm);
  using Float = std::conditional_t<kDtype == LIGHTOP_FLOAT16, cute::half_t, cute::bfloat16_t>;
  using Element = std::conditional_t<kDtype == LIGHTOP_INT8, int8_t, Float>;
  using Accumulator = std::conditional_t<kDtype == LIGHTOP_INT8, int32_t, float>;
  using Extents = cute::Shape<cute::_64, cute::Int<kRows>, cute::Int<kSliceBytes / sizeof(Element)>>;

  template <size_t... kIndices>
  LIGHTOP_DEVICE static void issue(uint64_t weights, uint64_t rows, Sum<kForm>* sums, cute::SM90::GMMA::ScaleOut scale,
                                   std::index_sequence<kIndices...>) {
    using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, Accumulator, Extents>());
    Instruction::fma(weights, rows, sums[kIndices]..., scale);
  }

  template <size_t... kIndices>
  LIGHTOP_DEVICE static void issue(const uint4& weights, uint64_t rows, Sum<kForm>* sums,
                                   cute::SM90::GMMA::ScaleOut scale, std::index_sequence<kIndices...>) {
    using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, Accumulator, Extents>());
    Instruction::fma(weights.x, weights.y, weights.z, weights.w, rows, sums[kIndices]..., scale);
  }
};

}  // namespace lightop::quant_gemm::gpu
