// sm90::Wgmma for FP8 (e4m3), with both operands in shared memory.
//
// Hopper keeps only about 13 bits of these sums, so the mainloop adds each step's to totals in float32.
#pragma once

#include "gpu/sm90/wgmma.cuh"

namespace lightop::quant_gemm::gpu {

template <int kN>
class Fp8Wgmma {
 public:
  using Accumulator = float;
  static constexpr int kM = 64, kAccumulators = kM * kN / kWarpgroupThreads;

  LIGHTOP_DEVICE static void issue(sm90::Descriptor a, sm90::Descriptor b, float* d, bool adds) {
    issue(a, b, d, adds ? Scale::One : Scale::Zero, std::make_index_sequence<kAccumulators>{});
  }
  LIGHTOP_DEVICE static void pin(float* d) {
    unrolled<kAccumulators>([&](int i) { cute::warpgroup_fence_operand(d[i]); });
  }

 private:
  using Scale = cute::SM90::GMMA::ScaleOut;
  using Shape = cute::Shape<cute::Int<kM>, cute::Int<kN>, cute::Int<kSliceBytes>>;
  using Instruction =
      decltype(cute::SM90::GMMA::ss_op_selector<cute::float_e4m3_t, cute::float_e4m3_t, float, Shape>());

  template <size_t... kIndices>
  LIGHTOP_DEVICE static void issue(sm90::Descriptor a, sm90::Descriptor b, float* d, Scale scale,
                                   std::index_sequence<kIndices...>) {
    Instruction::fma(a.bits(), b.bits(), d[kIndices]..., scale);
  }
};

}  // namespace lightop::quant_gemm::gpu
