// The gradients of k, v and the logits, on tensor cores. A block keeps its keys, and their heads' queries stream past.
#include "attention/sm80/key_tile.cuh"
#include "attention/sm80/logits.cuh"
#include "attention/sm80/stored_patch.cuh"

namespace lightop::attention::gpu {
namespace {

// The gradients that a launch makes.
constexpr int kOfK = 1, kOfV = 2, kOfLogits = 4;

template <Dtype kDtype, int kDepth, int kGradients, Calls kCalls>
__global__ void __launch_bounds__(kPatchThreads, 2)
    sweep_for_keys(const __grid_constant__ AttentionBackwardPlan plan, const Stream stream) {
  using Bands = gpu::Bands<kDtype, kDepth>;
  constexpr int kKeptBytes = kPatchWarps * Bands::kBytes;
  constexpr bool kMakesK = kGradients & kOfK, kMakesV = kGradients & kOfV, kNeedsValues = kGradients != kOfV;
  const uint32_t shared = pinned_address(ptx::dynamic_shared_memory());
  const uint32_t k = shared + threadIdx.x / kWarpSize * Bands::kBytes, v = k + kKeptBytes;
  const uint64_t seed = plan.dropout.seed();
  for_each_block_task(KeyTile::count(plan), [&](int64_t task) {
    KeyTile tile(task, plan);
    if (tile.is_past_end(plan)) return;
    const Corner& corner = tile.corner;
    Bands::template fetch_for_each_warp<Side::kKeys>(shared, tile.of_block(plan.k, plan.depth), plan);
    if (kNeedsValues)
      Bands::template fetch_for_each_warp<Side::kKeys>(shared + kKeptBytes, tile.of_block(plan.v, plan.value_depth),
                                                       plan);

    Sums<kDepth> grad_k, grad_v;
    tile.for_each_head(plan, [&] {
      tile.sweep_queries<Bands>(stream, shared, plan, [&](uint32_t q, uint32_t grad_y) {
        if (!corner.sees_any_key(plan)) return;
        const bool stores_logits = kCalls != Calls::kWithoutBias && (kGradients & kOfLogits) && plan.grad_logits;
        const SeenKeys seen(corner, plan);
        if (!seen.any_in_patch()) {
          if (stores_logits) store_patch({}, corner, plan);
          return;
        }
        RecalledPatch<kDtype, kDepth, kCalls> patch(corner, seen, q, k, seed, plan);
        if constexpr (kMakesV) Bands::add_weighted_rows(grad_v, patch.kept_probabilities().transposed(), grad_y);
        if constexpr (kNeedsValues) {
          Patch grads = patch.grad_logits(grad_y, v, plan);
          if (stores_logits) store_patch(PackedPatch::of(kDtype, grads), corner, plan);
          if constexpr (kMakesK) {
            if (plan.softcap) pass_through_cap<kDtype, kDepth>(grads, q, k, plan);
            Bands::add_weighted_rows(grad_k, PackedPatch::of(kDtype, grads).transposed(), q);
          }
        }
      });
    });

    if (kMakesK && plan.grad.k) tile.store<Bands>(grad_k, plan.scale, k, plan.grad.k, plan.depth, plan);
    if (kMakesV && plan.grad.v)
      tile.store<Bands>(grad_v, plan.dropout.kept_scale, k, plan.grad.v, plan.value_depth, plan);
    __syncthreads();
  });
}

template <Dtype kDtype, int kDepth, int kGradients>
void enqueue_sweep(const AttentionBackwardPlan& plan, const Launch& launch) {
  const Stream stream(Bands<kDtype, kDepth>::kBytes, 2, 0, launch);
  const Grid grid = stream.grid(KeyTile::count(plan));
  auto run = [&](auto calls) {
    enqueue<sweep_for_keys<kDtype, kDepth, kGradients, calls()>>(grid, launch, plan, stream);
  };
  if constexpr (kGradients != (kOfV | kOfLogits)) {
    if (!plan.bias) return run(std::integral_constant<Calls, Calls::kWithoutBias>{});
  }
  if constexpr ((kGradients & kOfLogits) != 0) {
    if (plan.keys % kChunk == 0) return run(std::integral_constant<Calls, Calls::kOfWholeChunks>{});
  }
  run(std::integral_constant<Calls, Calls::kAll>{});
}

}  // namespace

void enqueue_key_gradients(const AttentionBackwardPlan& plan, const Launch& launch) {
  with_bands(plan, [&](auto dtype, auto depth) {
    // Registers hold the gradients of both k and v only up to this depth.
    if constexpr (depth <= 64) {
      enqueue_sweep<dtype, depth, kOfK | kOfV | kOfLogits>(plan, launch);
    } else {
      if (plan.grad_logits) {
        enqueue_sweep<dtype, depth, kOfV | kOfLogits>(plan, launch);
      } else if (plan.grad.v) {
        enqueue_sweep<dtype, depth, kOfV>(plan, launch);
      }
      if (!plan.grad.k) return;
      plan.stores_score_gradient() ? enqueue_key_product(plan, launch)
                                   : enqueue_sweep<dtype, depth, kOfK>(plan, launch);
    }
  });
}

}  // namespace lightop::attention::gpu
