// The entry points of the kernels that a HIP build leaves out. The teller declines the same calls.
#include "attention/gpu_plan.h"
#include "conv/tactic.h"
#include "runtime/error.h"
#include "runtime/gpu_features.h"

namespace lightop {

struct DenseGemmArgs;
struct MoeGemmArgs;
struct FusedExpertsArgs;

namespace gpu {

void dense_gemm(const DenseGemmArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoQuantisedGemms); }
void moe_gemm(const MoeGemmArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoQuantisedGemms); }
void fused_experts(const FusedExpertsArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoQuantisedGemms); }

// That leaves the baseline.
void add_dense_tactics(const ConvArgs&, const ConvShape&, const Launch&, std::vector<Tactic>&) {}

// No call suits tensor cores here, so attention takes its baseline too.
constexpr const char* kNoTiles = "a HIP build has no tiled attention";
void enqueue_tiled_forward(const AttentionPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_query_gradients(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_query_product(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_key_gradients(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }

}  // namespace gpu
}  // namespace lightop
