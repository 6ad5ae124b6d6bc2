// A block's queries, which stay with it while the keys and values stream past.
#pragma once

#include "attention/sm80/corner.cuh"

namespace lightop::attention::gpu {

struct QueryTile {
  // Later queries see more keys, so they start first.
  LIGHTOP_DEVICE QueryTile(int head, int64_t index, const AttentionPlan& plan)
      : corner(index / ceil_div(plan.queries, kBlockRows), head, plan) {
    const int tiles = ceil_div(plan.queries, kBlockRows);
    first = (tiles - 1 - index % tiles) * kBlockRows;
    corner.query = first + threadIdx.x / kWarpSize * kPatch;
    corner.key = plan.band(corner.span).first_key(corner.query) & -kPatch;
  }

  // Only a packed sample has such tiles.
  LIGHTOP_DEVICE bool is_past_end() const { return first >= corner.span.queries; }
  LIGHTOP_DEVICE BandRows of_block(const HeadRows& tensor, int depth) const {
    return corner.query_rows(tensor, first, depth);
  }
  LIGHTOP_DEVICE BandRows of_warp(const HeadRows& tensor, int depth) const {
    return corner.query_rows(tensor, corner.query, depth);
  }

  // Calls use(k, v) at each corner from which the warp sees a key of the band. Those are consecutive.
  template <class Bands, bool kNeedsValues = true, class Use>
  LIGHTOP_DEVICE void sweep_keys(const Stream& stream, uint32_t shared, const AttentionPlan& plan, Use use) {
    const int kv_head = corner.head / static_cast<int>(plan.group);
    const Band band = plan.band(corner.span);
    int next_key = band.first_key(first) & -kPatch, idle_steps = (corner.key - next_key) / kPatch;
    auto fetch = [&](uint32_t stage) {
      Bands::template fetch<Side::kKeys>(stage, corner.key_rows(plan.k, kv_head, next_key, plan.depth), plan);
      if constexpr (kNeedsValues) {
        const BandRows values = corner.key_rows(plan.v, kv_head, next_key, plan.value_depth);
        Bands::template fetch<Side::kKeys>(stage + Bands::kBytes, values, plan);
      }
      next_key += kPatch;
    };
    const int steps = ceil_div(band.end_key(first + kBlockRows - 1) - next_key, kPatch);
    stream.run(shared, steps, fetch, [&](uint32_t stage) {
      if (idle_steps-- > 0 || !corner.sees_any_key(plan)) return;
      use(stage, stage + Bands::kBytes);
      corner.key += kPatch;
    });
  }

  Corner corner;
  int first;
};

// For a kernel that takes one such tile as each task.
template <auto kKernel, class Bands, class Plan>
void enqueue_query_tiles(const Plan& plan, const Launch& launch) {
  const int64_t tiles_per_head = plan.tiles_per_head();
  const Stream stream(Bands::kBytes, 1, 0, launch);
  enqueue<kKernel>(stream.grid(plan.heads * tiles_per_head), launch, plan, stream, tiles_per_head);
}

}  // namespace lightop::attention::gpu
