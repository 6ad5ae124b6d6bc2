// No call suits tensor cores in a HIP build, so attention takes its baseline and never comes here.
#include "attention/gpu/plan.h"
#include "runtime/error.h"

namespace lightop::attention::gpu {

constexpr const char* kNoTiles = "a HIP build has no tiled attention";

void enqueue_tiled_forward(const AttentionPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_query_gradients(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_query_product(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_key_gradients(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }

}  // namespace lightop::attention::gpu
