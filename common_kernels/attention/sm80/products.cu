// The gradients of q and k as plain products, where the logits' gradient has been stored and need not be made again.
#include "attention/sm80/key_tile.cuh"
#include "attention/sm80/query_tile.cuh"
#include "attention/sm80/stored_patch.cuh"

namespace lightop::attention::gpu {
namespace {

// The stored patches along one side, each loaded a step ahead.
template <int Corner::* kSide>
class PatchQueue {
 public:
  LIGHTOP_DEVICE PatchQueue(const Corner& first, const AttentionBackwardPlan& plan)
      : ahead_(first), plan_(plan), coming_(load_patch(first, plan)) {}

  LIGHTOP_DEVICE PackedPatch next() {
    const PackedPatch arrived = coming_;
    ahead_.*kSide += kPatch;
    coming_ = load_patch(ahead_, plan_);
    return arrived;
  }

 private:
  Corner ahead_;
  const AttentionBackwardPlan& plan_;
  PackedPatch coming_;
};

template <Dtype kDtype, int kDepth>
__global__ void __launch_bounds__(kPatchThreads, kDepth <= 64 ? 3 : 2)
    weigh_keys(const __grid_constant__ AttentionBackwardPlan plan, const Stream stream, const int64_t tiles_per_head) {
  using Bands = gpu::Bands<kDtype, kDepth>;
  const uint32_t shared = pinned_address(ptx::dynamic_shared_memory());
  for_each_block_task(plan.heads * tiles_per_head, [&](int64_t task) {
    QueryTile tile(task / tiles_per_head, task % tiles_per_head, plan);
    PatchQueue<&Corner::key> patches(tile.corner, plan);
    Sums<kDepth> grad_q;
    tile.sweep_keys<Bands, false>(stream, shared, plan,
                                  [&](uint32_t k, uint32_t) { Bands::add_weighted_rows(grad_q, patches.next(), k); });
    auto scale = [&](int) { return plan.scale + tile.corner.span.filler(); };
    const uint32_t own_band = shared + threadIdx.x / kWarpSize * Bands::kBytes;
    Bands::template store<Side::kQueries>(grad_q, scale, own_band, tile.of_warp(plan.grad.q, plan.depth));
  });
}

template <Dtype kDtype, int kDepth>
__global__ void __launch_bounds__(kPatchThreads, 2)
    weigh_queries(const __grid_constant__ AttentionBackwardPlan plan, const Stream stream) {
  using Bands = gpu::Bands<kDtype, kDepth>;
  const uint32_t shared = pinned_address(ptx::dynamic_shared_memory());
  for_each_block_task(KeyTile::count(plan), [&](int64_t task) {
    KeyTile tile(task, plan);
    Sums<kDepth> grad_k;
    tile.for_each_head(plan, [&] {
      PatchQueue<&Corner::query> patches(tile.corner, plan);
      tile.sweep_queries<Bands, false>(stream, shared, plan, [&](uint32_t q, uint32_t) {
        Bands::add_weighted_rows(grad_k, patches.next().transposed(), q);  // hidden patches hold zeros
      });
    });
    const uint32_t own_band = shared + threadIdx.x / kWarpSize * Bands::kBytes;
    tile.store<Bands>(grad_k, plan.scale, own_band, plan.grad.k, plan.depth, plan);
  });
}

}  // namespace

void enqueue_query_product(const AttentionBackwardPlan& plan, const Launch& launch) {
  with_bands(plan, [&](auto dtype, auto depth) {
    enqueue_query_tiles<weigh_keys<dtype, depth>, Bands<dtype, depth>>(plan, launch);
  });
}

void enqueue_key_product(const AttentionBackwardPlan& plan, const Launch& launch) {
  with_bands(plan, [&](auto dtype, auto) {
    const Stream stream(Bands<dtype, kMostTensorCoreDepth>::kBytes, 1, 0, launch);
    enqueue<weigh_queries<dtype, kMostTensorCoreDepth>>(stream.grid(KeyTile::count(plan)), launch, plan, stream);
  });
}

}  // namespace lightop::attention::gpu
