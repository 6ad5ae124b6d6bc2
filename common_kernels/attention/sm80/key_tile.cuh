// A block's keys, which stay with it while the queries of their heads stream past.
#pragma once

#include "attention/sm80/corner.cuh"

namespace lightop::attention::gpu {

struct KeyTile {
  LIGHTOP_HOST_DEVICE static int64_t count(const AttentionPlan& plan) {
    return plan.kv_heads * plan.batch * ceil_div(plan.keys, kBlockRows);
  }

  LIGHTOP_DEVICE KeyTile(int64_t index, const AttentionPlan& plan)
      : corner(index / ceil_div(plan.keys, kBlockRows) % plan.batch, 0, plan) {
    const int tiles = ceil_div(plan.keys, kBlockRows);
    kv_head = index / tiles / plan.batch;
    first = index % tiles * kBlockRows;
    first_query = plan.band(corner.span).first_query(first) & -kPatch;
    corner.key = first + threadIdx.x / kWarpSize * kPatch;
  }

  // Only a packed sample has such tiles.
  LIGHTOP_DEVICE bool is_past_end(const AttentionPlan& plan) const {
    return first >= plan.rows_of_key_gradients(corner.span);
  }
  LIGHTOP_DEVICE BandRows of_block(const HeadRows& tensor, int depth) const {
    return corner.key_rows(tensor, kv_head, first, depth);
  }

  // Writes the warp's part of a gradient, by way of a band of its own.
  template <class Bands, class Sums>
  LIGHTOP_DEVICE void store(Sums& sums, float factor, uint32_t band, const HeadRows& gradient, int depth,
                            const AttentionPlan& plan) const {
    BandRows rows = corner.key_rows(gradient, kv_head, corner.key, depth);
    rows.count = plan.rows_of_key_gradients(corner.span) - corner.key;
    Bands::template store<Side::kKeys>(sums, [&](int) { return factor + corner.span.filler(); }, band, rows);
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
    int next_query = first_query;
    auto fetch = [&](uint32_t stage) {
      Bands::template fetch<Side::kQueries>(stage, corner.query_rows(plan.q, next_query, plan.depth), plan);
      if constexpr (kNeedsGradY) {
        const BandRows grad_y = corner.query_rows(plan.grad.y, next_query, plan.value_depth);
        Bands::template fetch<Side::kQueries>(stage + Bands::kBytes, grad_y, plan);
      }
      next_query += kPatch;
    };
    const Band band = plan.band(corner.span);
    const int steps = first < band.keys ? ceil_div(band.end_query(first + kBlockRows - 1) - first_query, kPatch) : 0;
    stream.run(shared, steps, fetch, [&](uint32_t stage) {
      use(stage, stage + Bands::kBytes);
      corner.query += kPatch;
    });
  }

  Corner corner;
  int kv_head, first, first_query;
};

}  // namespace lightop::attention::gpu
