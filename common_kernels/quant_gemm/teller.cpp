// The quantised GEMMs run everywhere but on a GPU without NVIDIA's tensor cores.
#include "runtime/teller.h"

#include "generated/dense_gemm_args.h"
#include "generated/fused_experts_args.h"
#include "generated/moe_gemm_args.h"
#include "generated/quantized_linear_args.h"
#include "generated/quantized_linear_backward_args.h"
#include "runtime/gpu_features.h"

namespace lightop::quant_gemm {
namespace {

template <class Args>
Verdict judge_product(const Args&, int32_t device) {
  return device == LIGHTOP_CUDA && !kHasTensorCores ? unsupported(kNoQuantisedGemms) : kCovered;
}

const Rule<DenseGemmArgs> kDense(judge_product);
const Rule<QuantizedLinearArgs> kLinear(judge_product);
const Rule<QuantizedLinearBackwardArgs> kLinearBackward(judge_product);
const Rule<MoeGemmArgs> kGrouped(judge_product);
const Rule<FusedExpertsArgs> kExperts(judge_product);

}  // namespace
}  // namespace lightop::quant_gemm
