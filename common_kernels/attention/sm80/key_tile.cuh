// A block's keys, which stay with it while the queries of their heads stream past.
#pragma once

#include "attention/sm80/corner.cuh"

namespace lightop::attention::gpu {

struct KeyTile {
  LIGHTOP_HOST_DEVICE static int64_t count(const AttentionPlan& plan) {
    return plan.kv_heads * plan.batch * ceil_div(plan.keys, kBlockRows);
  }

  LIGHTOP_DEVICE KeyTile(int64_t index, const AttentionPlan& plan) {
    const int queries = plan.queries, keys = plan.keys, tiles = ceil_div(keys, kBlockRows);
    kv_head = index / tiles / plan.batch;
    first = index % tiles * kBlockRows;
    first_query = plan.causal ? max(first + queries - keys, 0) / kPatch * kPatch : 0;
    corner = {static_cast<int>(index / tiles % plan.batch), 0, 0,
              first + static_cast<int>(threadIdx.x) / kWarpSize * kPatch};
  }

  LIGHTOP_DEVICE BandRows of_block(const HeadRows& tensor, const AttentionPlan& plan) const {
    return {tensor, corner.sample, kv_head, first, plan.keys};
  }
  LIGHTOP_DEVICE BandRows of_warp(const HeadRows& tensor, const AttentionPlan& plan) const {
    return {tensor, corner.sample, kv_head, corner.key, plan.keys};
  }

  // Calls body() at the first corner of each head.
  template <class Body>
  LIGHTOP_DEVICE void for_each_head(const AttentionPlan& plan, Body body) {
    const int group = plan.group;
#pragma unroll 1
    for (corner.head = kv_head * group; corner.head < (kv_head + 1) * group; ++corner.head) {
      corner.query = first_query;
      body();
    }
  }

  // Calls use(q, grad_y) at each corner of this head, whether or not it sees a key.
  template <class Bands, bool kNeedsGradY = true, class Use>
  LIGHTOP_DEVICE void sweep_queries(const Stream& stream, uint32_t shared, const AttentionBackwardPlan& plan, Use use) {
    const int queries = plan.queries;
    int next_query = first_query;
    auto fetch = [&](uint32_t stage) {
      auto rows = [&](const HeadRows& tensor) {
        return BandRows(tensor, corner.sample, corner.head, next_query, queries);
      };
      Bands::template fetch<Side::kQueries>(stage, rows(plan.q), plan);
      if constexpr (kNeedsGradY) Bands::template fetch<Side::kQueries>(stage + Bands::kBytes, rows(plan.grad.y), plan);
      next_query += kPatch;
    };
    stream.run(shared, ceil_div(queries - first_query, kPatch), fetch, [&](uint32_t stage) {
      use(stage, stage + Bands::kBytes);
      corner.query += kPatch;
    });
  }

  int kv_head, first, first_query;
  Corner corner;
};

}  // namespace lightop::attention::gpu
