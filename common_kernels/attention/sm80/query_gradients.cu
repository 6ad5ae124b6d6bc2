// The gradients of q and of the relative bias, on tensor cores. A block keeps its queries, and the keys stream past.
#include "attention/sm80/logits.cuh"
#include "attention/sm80/query_tile.cuh"

namespace lightop::attention::gpu {
namespace {

// Sums a warp's patches along their diagonals, as it moves along the keys.
//
// Four lanes hold the same queries. They join their sums into 32 consecutive diagonals, and lay those in a ring of
// their own, each group 4 further back than the last. Each step completes 32 places of all eight rings.
class DiagonalSums {
  static constexpr int kRings = kPatch / kLaneRows, kRingSize = 2 * kPatch;
  static constexpr int kOverhang = kLaneRows - 1;  // of a lane's diagonals, past its 8 keys

 public:
  static constexpr int kBytes = kRings * kRingSize * sizeof(float);

  LIGHTOP_DEVICE DiagonalSums(uint32_t rings, float* totals) : rings_(rings), totals_(totals) {}

  LIGHTOP_DEVICE void start() {
    for (int offset = lane_id() * 16; offset < kBytes; offset += kWarpSize * 16)
      *shared_at<float4>(rings_ + offset) = {};
  }

  // The warp must have synchronised since the last call.
  LIGHTOP_DEVICE void add(Patch& patch, int first_diagonal) {
    float sums[kLaneDiagonals];
    unrolled<kLaneDiagonals>([&](int i) { sums[i] = -0.f; });
    patch.for_each([&](int row, int column, float value) { sums[diagonal_of(row, column)] += value; });
    // The last lane's overhang belongs to the first lane's next patch.
    unrolled<kOverhang>([&](int i) {
      const float passed = from_previous_lane(4, sums[kChunk + i]);
      sums[i] += first_lane_key() == 0 ? carried_[i] : passed;
      carried_[i] = passed;
    });
    auto address = [&](int ring, int diagonal) {
      return rings_ + (ring * kRingSize + ((first_diagonal + diagonal) & (kRingSize - 1))) * sizeof(float);
    };
    unrolled<2>([&](int half) {
      const float* four = sums + 4 * half;
      *shared_at<float4>(address(lane_id() / 4, first_lane_diagonal() + 4 * half)) = {four[0], four[1], four[2],
                                                                                      four[3]};
    });
    __syncwarp();
    float total = 0;
    unrolled<kRings>([&](int ring) { total += *shared_at<float>(address(ring, lane_id())); });
    // No other thread ever adds here. The atomic only spares waiting for the old value.
    atomicAdd(totals_ + first_diagonal + lane_id(), total);
  }

  // For a hidden patch, and after the last one.
  LIGHTOP_DEVICE void add_nothing(int first_diagonal) {
    Patch nothing;
    add(nothing, first_diagonal);
  }

 private:
  uint32_t rings_;
  float* totals_;
  float carried_[kOverhang] = {};
};

// Past the last key, a query that is NaN has NaN too, which would reach relative positions that it does not have.
LIGHTOP_DEVICE void clear_padding(Patch& grads, const Corner& corner) {
  const int keys = corner.span.keys;
  if (corner.key + kPatch <= keys) return;
  grads.for_each([&](int, int column, float& grad) { grad = corner.lane_key() + column < keys ? grad : 0; });
}

template <Dtype kDtype, int kDepth>
__global__ void __launch_bounds__(kPatchThreads, query_gradient_blocks_per_multiprocessor(kDepth))
    sweep_for_queries(const __grid_constant__ AttentionBackwardPlan plan, const Stream stream) {
  using Bands = gpu::Bands<kDtype, kDepth>;
  constexpr int kKeptBytes = kPatchWarps * Bands::kBytes;
  const int warp = threadIdx.x / kWarpSize;
  const uint32_t shared = pinned_address(ptx::dynamic_shared_memory());
  const uint32_t q = shared + warp * Bands::kBytes, grad_y = q + kKeptBytes;
  const uint64_t seed = plan.dropout.seed();
  const int64_t tiles_per_head = plan.tiles_per_head();
  for_each_block_task(plan.heads * plan.blocks_per_head, [&](int64_t task) {
    float* const partials = plan.relative_partials + (task * kPatchWarps + warp) * plan.table_width();
    if (plan.relative_partials) {
      for (int place = lane_id(); place < plan.table_width(); place += kWarpSize) partials[place] = 0;
    }
#pragma unroll 1
    for (int64_t index = task % plan.blocks_per_head; index < tiles_per_head; index += plan.blocks_per_head) {
      QueryTile tile(task / plan.blocks_per_head, index, plan);
      if (tile.is_past_end()) continue;
      const Corner& corner = tile.corner;
      Bands::template fetch_for_each_warp<Side::kQueries>(shared, tile.of_block(plan.q, plan.depth), plan);
      Bands::template fetch_for_each_warp<Side::kQueries>(shared + kKeptBytes,
                                                          tile.of_block(plan.grad.y, plan.value_depth), plan);
      DiagonalSums diagonals(shared + 2 * kKeptBytes + warp * DiagonalSums::kBytes, partials);
      if (plan.relative_partials) diagonals.start();

      Sums<kDepth> grad_q;
      tile.sweep_keys<Bands>(stream, shared, plan, [&](uint32_t k, uint32_t v) {
        const SeenKeys seen(corner, plan);
        if (!seen.any_in_patch()) {
          if (plan.relative_partials) diagonals.add_nothing(corner.first_diagonal(plan));
          return;
        }
        Patch grads = RecalledPatch<kDtype, kDepth>(corner, seen, q, k, seed, plan).grad_logits(grad_y, v, plan);
        if (plan.relative_partials) {
          clear_padding(grads, corner);
          diagonals.add(grads, corner.first_diagonal(plan));
        }
        if (plan.softcap) pass_through_cap<kDtype, kDepth>(grads, q, k, plan);
        Bands::add_weighted_rows(grad_q, PackedPatch::of(kDtype, grads), k);
      });

      if (plan.relative_partials) diagonals.add_nothing(corner.first_diagonal(plan));
      if (plan.grad.q) {
        auto scale = [&](int) { return plan.scale + corner.span.filler(); };
        Bands::template store<Side::kQueries>(grad_q, scale, q, tile.of_warp(plan.grad.q, plan.depth));
      }
      __syncthreads();
    }
  });
}

}  // namespace

void enqueue_query_gradients(const AttentionBackwardPlan& plan, const Launch& launch) {
  const int ring_bytes = plan.relative_partials ? kPatchWarps * DiagonalSums::kBytes : 0;
  with_bands(plan, [&](auto dtype, auto depth) {
    const Stream stream(Bands<dtype, depth>::kBytes, 2, ring_bytes, launch);
    enqueue<sweep_for_queries<dtype, depth>>(stream.grid(plan.heads * plan.blocks_per_head), launch, plan, stream);
  });
}

}  // namespace lightop::attention::gpu
