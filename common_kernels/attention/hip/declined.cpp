// No call suits tensor cores in a HIP build, so attention takes its baseline and never comes here.
#include "attention/sm90/entry.h"
#include "runtime/error.h"

namespace lightop::attention::gpu {

constexpr const char* kNoTiles = "a HIP build has no tiled attention";

void enqueue_tiled_forward(const AttentionPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_query_gradients(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_query_product(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }
void enqueue_key_gradients(const AttentionBackwardPlan&, const Launch&) { fail(LIGHTOP_UNSUPPORTED, kNoTiles); }

}  // namespace lightop::attention::gpu

namespace lightop::attention::hopper {

bool may_take(const gpu::AttentionPlan&, const Launch&) { return false; }
bool run_forward(const gpu::AttentionPlan&, Launch&) { return false; }
bool run_backward(const gpu::AttentionBackwardPlan&, const Tensor&, Launch&) { return false; }

}  // namespace lightop::attention::hopper
