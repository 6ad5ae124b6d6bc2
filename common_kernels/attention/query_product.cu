// The gradient of q as a plain product, where the logits' gradient has been stored and need not be made again.
#include "attention/query_tile.cuh"
#include "attention/stored_patch.cuh"

namespace lightop::gpu {
namespace {

template <Dtype kDtype, int kDepth>
__global__ void __launch_bounds__(kPatchThreads, kDepth <= 64 ? 3 : 2)
    weigh_keys(const __grid_constant__ AttentionBackwardPlan plan, const Stream stream, const int64_t tiles_per_head) {
  using Bands = gpu::Bands<kDtype, kDepth>;
  const uint32_t shared = pinned_address(ptx::dynamic_shared_memory());
  for_each_block_task(plan.heads * tiles_per_head, [&](int64_t task) {
    QueryTile tile(task / tiles_per_head, task % tiles_per_head, plan);
    Corner ahead = tile.corner;
    PackedPatch next{};
    auto load_ahead = [&] {
      if (ahead.sees_any_key(plan)) next = load_patch(ahead, plan);
      ahead.key += kPatch;
    };
    load_ahead();
    Sums<kDepth> grad_q;
    tile.sweep_keys<Bands, false>(stream, shared, plan, [&](uint32_t k, uint32_t) {
      const PackedPatch grads = next;
      load_ahead();
      Bands::add_weighted_rows(grad_q, grads, k);
    });
    auto scale = [&](int) { return plan.scale; };
    const uint32_t own_band = shared + threadIdx.x / kWarpSize * Bands::kBytes;
    Bands::template store<Side::kQueries>(grad_q, scale, own_band, tile.of_warp(plan.grad.q, plan), plan.depth);
  });
}

}  // namespace

void enqueue_query_product(const AttentionBackwardPlan& plan, const Launch& launch) {
  const int64_t tiles_per_head = plan.tiles_per_head();
  with_bands(plan, [&](auto dtype, auto depth) {
    const Stream stream(Bands<dtype, depth>::kBytes, 1, 0, launch);
    enqueue<weigh_keys<dtype, depth>>(stream.grid(plan.heads * tiles_per_head), launch, plan, stream, tiles_per_head);
  });
}

}  // namespace lightop::gpu
