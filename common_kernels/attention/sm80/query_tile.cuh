// A block's queries, which stay with it while the keys and values stream past.
#pragma once

#include "attention/sm80/corner.cuh"

namespace lightop::attention::gpu {

struct QueryTile {
  // Later queries see more keys, so they start first.
  LIGHTOP_DEVICE QueryTile(int head, int64_t index, const AttentionPlan& plan) {
    const int tiles = ceil_div(plan.queries, kBlockRows);
    first = (tiles - 1 - index % tiles) * kBlockRows;
    corner = {static_cast<int>(index / tiles), head, first + static_cast<int>(threadIdx.x) / kWarpSize * kPatch, 0};
  }

  LIGHTOP_DEVICE BandRows of_block(const HeadRows& tensor, const AttentionPlan& plan) const {
    return {tensor, corner.sample, corner.head, first, plan.queries};
  }
  LIGHTOP_DEVICE BandRows of_warp(const HeadRows& tensor, const AttentionPlan& plan) const {
    return {tensor, corner.sample, corner.head, corner.query, plan.queries};
  }

  // Calls use(k, v) at each corner from which the warp sees a key.
  template <class Bands, bool kNeedsValues = true, class Use>
  LIGHTOP_DEVICE void sweep_keys(const Stream& stream, uint32_t shared, const AttentionPlan& plan, Use use) {
    const int kv_head = corner.head / static_cast<int>(plan.group);
    int next_key = 0;
    auto fetch = [&](uint32_t stage) {
      Bands::template fetch<Side::kKeys>(stage, {plan.k, corner.sample, kv_head, next_key, plan.keys}, plan);
      if constexpr (kNeedsValues) {
        Bands::template fetch<Side::kKeys>(stage + Bands::kBytes, {plan.v, corner.sample, kv_head, next_key, plan.keys},
                                           plan);
      }
      next_key += kPatch;
    };
    stream.run(shared, ceil_div(plan.visible_keys(first + kBlockRows - 1), kPatch), fetch, [&](uint32_t stage) {
      if (!corner.sees_any_key(plan)) return;
      use(stage, stage + Bands::kBytes);
      corner.key += kPatch;
    });
  }

  int first;
  Corner corner;
};

// For a kernel that takes one such tile as each task.
template <auto kKernel, class Bands, class Plan>
void enqueue_query_tiles(const Plan& plan, const Launch& launch) {
  const int64_t tiles_per_head = plan.tiles_per_head();
  const Stream stream(Bands::kBytes, 1, 0, launch);
  enqueue<kKernel>(stream.grid(plan.heads * tiles_per_head), launch, plan, stream, tiles_per_head);
}

}  // namespace lightop::attention::gpu
