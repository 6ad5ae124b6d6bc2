// The gradients of k, v and the logits, on tensor cores. A block keeps its keys, and their heads' queries stream past.
#include "attention/logits.cuh"
#include "attention/stored_patch.cuh"

namespace lightop::gpu {
namespace {

// It is short of registers, so each way of making the mask has a kernel to itself.
template <Dtype kDtype, int kDepth, bool kMakesK, bool kMakesV, bool kRaggedRows>
__global__ void __launch_bounds__(kPatchThreads, 2)
    sweep_for_keys(const __grid_constant__ AttentionBackwardPlan plan, const Stream stream) {
  using Bands = gpu::Bands<kDtype, kDepth>;
  constexpr int kKeptBytes = kPatchWarps * Bands::kBytes;
  const int warp = threadIdx.x / kWarpSize;
  const uint32_t shared = pinned_address(ptx::dynamic_shared_memory());
  const uint32_t k = shared + warp * Bands::kBytes, v = k + kKeptBytes;
  const uint64_t seed = plan.dropout.seed();
  const int queries = plan.queries, keys = plan.keys, tiles = ceil_div(keys, kBlockRows);
  for_each_block_task(plan.kv_heads * plan.batch * tiles, [&](int64_t task) {
    const int64_t kv_head = task / tiles / plan.batch, sample = task / tiles % plan.batch;
    const int first_key = task % tiles * kBlockRows;
    auto rows_from = [&](int key, const HeadRows& tensor) { return BandRows(tensor, sample, kv_head, key, keys); };
    Bands::template fetch_for_each_warp<Side::kKeys>(shared, rows_from(first_key, plan.k), plan);
    if (kMakesK)
      Bands::template fetch_for_each_warp<Side::kKeys>(shared + kKeptBytes, rows_from(first_key, plan.v), plan);

    const int first_query = plan.causal ? max(first_key + queries - keys, 0) / kPatch * kPatch : 0;
    Corner corner{sample, 0, 0, first_key + warp * kPatch};
    Sums<kDepth> grad_k, grad_v;
#pragma unroll 1
    for (corner.head = kv_head * plan.group; corner.head < (kv_head + 1) * plan.group; ++corner.head) {
      int next_query = corner.query = first_query;
      auto fetch = [&](uint32_t stage) {
        auto rows = [&](const HeadRows& tensor) { return BandRows(tensor, sample, corner.head, next_query, queries); };
        Bands::template fetch<Side::kQueries>(stage, rows(plan.q), plan);
        Bands::template fetch<Side::kQueries>(stage + Bands::kBytes, rows(plan.grad.y), plan);
        next_query += kPatch;
      };
      stream.run(shared, ceil_div(queries - first_query, kPatch), fetch, [&](uint32_t q) {
        const uint32_t grad_y = q + Bands::kBytes;
        if (corner.sees_any_key(plan)) {
          RecalledPatch<kDtype, kDepth> patch(corner, q, k, seed, kRaggedRows, plan);
          if constexpr (kMakesV) Bands::add_weighted_rows(grad_v, patch.kept_probabilities().transposed(), grad_y);
          if constexpr (kMakesK) {
            Patch grads = patch.grad_logits(grad_y, v, plan);
            const PackedPatch packed = PackedPatch::of(kDtype, grads);
            Bands::add_weighted_rows(grad_k, packed.transposed(), q);
            if (plan.grad_logits) store_patch(packed, corner, plan);
          }
        }
        corner.query += kPatch;
      });
    }

    auto store = [&](Sums<kDepth>& sums, float factor, const HeadRows& target) {
      if (!target) return;
      Bands::template store<Side::kKeys>(
          sums, [&](int) { return factor; }, k, rows_from(corner.key, target), plan.depth);
    };
    if constexpr (kMakesK) store(grad_k, plan.scale, plan.grad.k);
    if constexpr (kMakesV) store(grad_v, plan.dropout.kept_scale, plan.grad.v);
    __syncthreads();
  });
}

template <Dtype kDtype, int kDepth, bool kMakesK, bool kMakesV>
void enqueue_sweep(const AttentionBackwardPlan& plan, const Launch& launch) {
  const Stream stream(Bands<kDtype, kDepth>::kBytes, 2, 0, launch);
  const Grid grid = stream.grid(plan.kv_heads * plan.batch * ceil_div(plan.keys, kBlockRows));
  with_constant<false, true>(plan.has_ragged_rows(), [&](auto ragged) {
    enqueue<sweep_for_keys<kDtype, kDepth, kMakesK, kMakesV, ragged()>>(grid, launch, plan, stream);
  });
}

}  // namespace

void enqueue_key_gradients(const AttentionBackwardPlan& plan, const Launch& launch) {
  with_bands(plan, [&](auto dtype, auto depth) {
    // Registers hold both gradients only up to this depth.
    if constexpr (depth <= 64) {
      enqueue_sweep<dtype, depth, true, true>(plan, launch);
    } else {
      if (plan.grad.k || plan.grad_logits) enqueue_sweep<dtype, depth, true, false>(plan, launch);
      if (plan.grad.v) enqueue_sweep<dtype, depth, false, true>(plan, launch);
    }
  });
}

}  // namespace lightop::gpu
