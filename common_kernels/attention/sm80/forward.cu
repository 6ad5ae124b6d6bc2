// Attention's result on tensor cores, by an online softmax.
#include "attention/sm80/logits.cuh"
#include "attention/sm80/query_tile.cuh"

namespace lightop::attention::gpu {
namespace {

template <int kDepth>
struct RunningSoftmax {
  LIGHTOP_DEVICE RunningSoftmax() {
    unrolled<kLaneRows>([&](int row) { peaks[row] = kNoPeakYet, totals[row] = 0; });
  }

  // Turns logits into weights, and counts them.
  LIGHTOP_DEVICE void absorb(Patch& logits) {
    // A peak may trail the largest logit by this much, which spares nearly all rescaling. Weights still fit float16.
    constexpr float kSlack = 4;
    float largest[kLaneRows];
    bool outgrown = false;
    unrolled<kLaneRows>([&](int row) {
      largest[row] = peaks[row];
      unrolled<kChunk>([&](int column) { largest[row] = fmaxf(largest[row], logits(row, column)); });
      outgrown |= largest[row] - peaks[row] > kSlack;
    });
    if (in_any_lane(outgrown)) {
      unrolled<kLaneRows>([&](int row) {
        const float peak = max_over_lanes(kLanesPerRow, largest[row]), shrink = exp_below(peaks[row], peak);
        peaks[row] = peak, totals[row] *= shrink;
        unrolled<Sums<kDepth>::kLaneColumns>([&](int column) { weighted(row, column) *= shrink; });
      });
    }
    logits.for_each([&](int row, int, float& value) { totals[row] += value = exp_below(value, peaks[row]); });
  }

  float peaks[kLaneRows], totals[kLaneRows];  // a total is this lane's alone
  Sums<kDepth> weighted;
};

template <Dtype kDtype, int kDepth>
__global__ void __launch_bounds__(kPatchThreads, kDepth <= 64 ? 3 : 2)
    attend(const __grid_constant__ AttentionPlan plan, const Stream stream, const int64_t tiles_per_head) {
  using Bands = gpu::Bands<kDtype, kDepth>;
  const uint32_t shared = pinned_address(ptx::dynamic_shared_memory());
  const uint32_t q = shared + threadIdx.x / kWarpSize * Bands::kBytes;
  const uint64_t seed = plan.dropout.seed();
  for_each_block_task(plan.heads * tiles_per_head, [&](int64_t task) {
    QueryTile tile(task / tiles_per_head, task % tiles_per_head, plan);
    if (tile.is_past_end()) return;
    const Corner& corner = tile.corner;
    Bands::template fetch_for_each_warp<Side::kQueries>(shared, tile.of_block(plan.q, plan.depth), plan);

    RunningSoftmax<kDepth> softmax;
    tile.sweep_keys<Bands>(stream, shared, plan, [&](uint32_t k, uint32_t v) {
      const SeenKeys seen(corner, plan);
      if (!seen.any_in_patch()) return;
      Patch patch = logits_of<kDtype, kDepth>(corner, seen, q, k, plan);
      softmax.absorb(patch);
      for_each_dropped(corner, seed, plan, [&](int row, int column) { patch(row, column) = 0; });
      Bands::add_weighted_rows(softmax.weighted, PackedPatch::of(kDtype, patch), v);
    });

    float* totals = softmax.totals;
    sum_over_lanes(kLanesPerRow, totals[0], totals[1], totals[2], totals[3]);
    float normalisers[kLaneRows];
    unrolled<kLaneRows>([&](int row) {
      const float shrink = plan.sinks ? absorb_sink(sink_of(plan, corner.head), softmax.peaks[row], totals[row]) : 1;
      normalisers[row] = (totals[row] == 0 ? 0 : shrink * plan.dropout.kept_scale / totals[row]) + corner.span.filler();
      const int query = corner.lane_query() + row;
      if (plan.stats && first_lane_key() == 0 && query < corner.span.queries) {
        save_stats(plan, corner.sample, corner.head, corner.span.first_query + query, softmax.peaks[row], totals[row]);
      }
    });
    auto normaliser = [&](int row) { return normalisers[row]; };
    Bands::template store<Side::kQueries>(softmax.weighted, normaliser, q, tile.of_warp(plan.y, plan.value_depth));
    __syncthreads();
  });
}

}  // namespace

void enqueue_tiled_forward(const AttentionPlan& plan, const Launch& launch) {
  with_bands(plan, [&](auto dtype, auto depth) {
    enqueue_query_tiles<attend<dtype, depth>, Bands<dtype, depth>>(plan, launch);
  });
}

}  // namespace lightop::attention::gpu
