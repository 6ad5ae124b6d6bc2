// A HIP build has no quantised GEMMs. The teller declines the same calls.
#include "generated/dense_gemm_args.h"
#include "generated/fused_experts_args.h"
#include "generated/moe_gemm_args.h"
#include "generated/quantized_linear_args.h"
#include "generated/quantized_linear_backward_args.h"
#include "runtime/error.h"
#include "runtime/gpu_features.h"
#include "runtime/launch.h"

namespace lightop::quant_gemm::gpu {

void dense_gemm(const DenseGemmArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoQuantisedGemms); }
void quantized_linear(const QuantizedLinearArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoQuantisedGemms); }
void quantized_linear_backward(const QuantizedLinearBackwardArgs&, Launch&) {
  fail(LIGHTOP_UNSUPPORTED, kNoQuantisedGemms);
}
void moe_gemm(const MoeGemmArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoQuantisedGemms); }
void fused_experts(const FusedExpertsArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoQuantisedGemms); }

}  // namespace lightop::quant_gemm::gpu
