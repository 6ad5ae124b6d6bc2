// A block's matrix product, a stage at a time, on CUTLASS's tensor-core atoms. Sums are float32.
//
// A stage is kRows and then kColumns swizzled rows of kTileDepth elements. multiply(stage, meanwhile) begins with
// the barrier that makes the stage's copies visible and frees the stage before it, and then calls meanwhile().
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>

#include "conv/dense/tiles.h"

namespace lightop::gpu {

template <Dtype kDtype>
using CuteElement = std::conditional_t<kDtype == LIGHTOP_FLOAT16, cute::half_t, cute::bfloat16_t>;

template <class Mma, int kRows, int kColumns>
class Accumulator {
 public:
  LIGHTOP_DEVICE Accumulator() { cute::clear(sums_); }

  template <int kPitch>
  LIGHTOP_DEVICE void store(float* rows) const {
    using namespace cute;
    const auto tile = make_tensor(make_smem_ptr(rows), Layout<Extents, Stride<Int<kPitch>, _1>>{});
    copy(AutoVectorizingCopyWithAssumedAlignment<64>{}, sums_, Mma{}.get_slice(threadIdx.x).partition_C(tile));
  }

 protected:
  using Extents = cute::Shape<cute::Int<kRows>, cute::Int<kColumns>>;

  decltype(cute::partition_fragment_C(Mma{}, Extents{})) sums_;
};

template <Dtype kDtype, int kRows>
using WarpMma =
    decltype(cute::make_tiled_mma(std::conditional_t<kDtype == LIGHTOP_FLOAT16, cute::SM80_16x8x16_F32F16F16F32_TN,
                                                     cute::SM80_16x8x16_F32BF16BF16F32_TN>{},
                                  cute::Layout<cute::Shape<cute::Int<kRows / 32>, cute::_2>>{},
                                  cute::Tile<cute::Int<kRows / 2>, cute::_32, cute::_16>{}));

// With mma.sync, from fragments that ldmatrix loads.
template <Dtype kDtype, int kRows, int kColumns>
class WarpMultiplier : public Accumulator<WarpMma<kDtype, kRows>, kRows, kColumns> {
 public:
  static constexpr bool kExists = true;

  template <class Meanwhile>
  LIGHTOP_DEVICE void multiply(const char* stage, Meanwhile meanwhile) {
    using namespace cute;
    __syncthreads();
    meanwhile();
    const auto* elements = reinterpret_cast<const CuteElement<kDtype>*>(stage);
    const auto a = swizzled<kRows>(elements);
    const auto b = swizzled<kColumns>(elements + kRows * kTileDepth);
    const WarpMma<kDtype, kRows> mma;
    const Copy_Atom<SM75_U32x4_LDSM_N, CuteElement<kDtype>> load_matrices;
    const auto load_a = make_tiled_copy_A(load_matrices, mma).get_slice(threadIdx.x);
    const auto load_b = make_tiled_copy_B(load_matrices, mma).get_slice(threadIdx.x);
    auto own_a = mma.get_slice(threadIdx.x).partition_fragment_A(a);
    auto own_b = mma.get_slice(threadIdx.x).partition_fragment_B(b);
#pragma unroll
    for (int k = 0; k < kTileDepth / 16; ++k) {
      copy(load_matrices, load_a.partition_S(a)(_, _, k), load_a.retile_D(own_a)(_, _, k));
      copy(load_matrices, load_b.partition_S(b)(_, _, k), load_b.retile_D(own_b)(_, _, k));
      gemm(mma, own_a(_, _, k), own_b(_, _, k), this->sums_);
    }
  }

 private:
  template <int kCount>
  LIGHTOP_DEVICE static auto swizzled(const CuteElement<kDtype>* first) {
    using namespace cute;
    const auto atom =
        composition(Swizzle<3, 3, 3>{}, Layout<Shape<_8, Int<kTileDepth>>, Stride<Int<kTileDepth>, _1>>{});
    return make_tensor(make_smem_ptr(first), tile_to_shape(atom, Shape<Int<kCount>, Int<kTileDepth>>{}));
  }
};

template <Dtype kDtype, int kRows, int kColumns>
using WarpgroupMma = decltype(cute::make_tiled_mma(
    cute::GMMA::ss_op_selector<CuteElement<kDtype>, CuteElement<kDtype>, float,
                               cute::Shape<cute::_64, cute::Int<kColumns>, cute::Int<kTileDepth>>>(),
    cute::Layout<cute::Shape<cute::Int<kRows / 64>, cute::_1, cute::_1>>{}));

// With wgmma, which reads shared memory by itself while the threads issue the next copies.
template <Dtype kDtype, int kRows, int kColumns>
class WarpgroupMultiplier : public Accumulator<WarpgroupMma<kDtype, kRows, kColumns>, kRows, kColumns> {
 public:
  static constexpr bool kExists = LIGHTOP_HAS_WARPGROUPS;

  template <class Meanwhile>
  LIGHTOP_DEVICE void multiply(const char* stage, Meanwhile meanwhile) {
    using namespace cute;
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
    const auto* elements = reinterpret_cast<const CuteElement<kDtype>*>(stage);
    WarpgroupMma<kDtype, kRows, kColumns> mma;
    const auto own = mma.get_slice(threadIdx.x);
    const auto a = own.make_fragment_A(own.partition_A(swizzled<kRows>(elements)));
    const auto b = own.make_fragment_B(own.partition_B(swizzled<kColumns>(elements + kRows * kTileDepth)));
    warpgroup_fence_operand(this->sums_);
    warpgroup_arrive();
    gemm(mma, a, b, this->sums_);
    warpgroup_commit_batch();
    meanwhile();
    warpgroup_wait<0>();
    warpgroup_fence_operand(this->sums_);
  }

 private:
  template <int kCount>
  LIGHTOP_DEVICE static auto swizzled(const CuteElement<kDtype>* first) {
    using namespace cute;
    return make_tensor(make_smem_ptr(first), tile_to_shape(GMMA::Layout_K_SW128_Atom<CuteElement<kDtype>>{},
                                                           Shape<Int<kCount>, Int<kTileDepth>>{}));
  }
};

}  // namespace lightop::gpu
