// Where a warp's patch begins, and which of its scores exist.
#pragma once

#include "attention/sm80/bands.cuh"

namespace lightop::attention::gpu {

// Queries and keys count from the sample's first.
struct Corner {
  LIGHTOP_DEVICE Corner(int sample, int head, const AttentionPlan& plan)
      : sample(sample), head(head), span(plan.span(sample)) {}

  LIGHTOP_DEVICE BandRows query_rows(const HeadRows& tensor, int first, int depth) const {
    return {tensor, sample, head, span.first_query + first, span.queries - first, depth};
  }
  LIGHTOP_DEVICE BandRows key_rows(const HeadRows& tensor, int kv_head, int first, int depth) const {
    return {tensor, sample, kv_head, span.first_key + first, span.keys - first, depth};
  }

  LIGHTOP_DEVICE int lane_query() const { return query + first_lane_query(); }
  LIGHTOP_DEVICE int lane_key() const { return key + first_lane_key(); }
  LIGHTOP_DEVICE char* lane_address(const HeadRows& scores) const {
    return scores.address(sample, head, lane_query(), lane_key());
  }
  // The index, in a table over relative positions, of the patch's last query and first key. A multiple of 32.
  LIGHTOP_DEVICE int first_diagonal(const AttentionPlan& plan) const {
    return key - query + static_cast<int>(plan.padded_queries()) - kPatch;
  }
  LIGHTOP_DEVICE bool is_inside(const AttentionPlan& plan) const {
    return query + kPatch <= static_cast<int>(plan.queries) && key + kPatch <= static_cast<int>(plan.keys);
  }
  LIGHTOP_DEVICE bool sees_any_key(const AttentionPlan& plan) const {
    const Band band = plan.band(span);
    return query < band.queries && key < band.end_key(query + kPatch - 1) && key + kPatch > band.first_key(query);
  }
  LIGHTOP_DEVICE bool sees_all_keys(const AttentionPlan& plan) const {
    const Band band = plan.band(span);
    return key + kPatch <= band.end_key(query) && key >= band.first_key(query + kPatch - 1);
  }
  // Those of one of the lane's rows that lie within the scores.
  LIGHTOP_DEVICE ElementSet existing_keys(int row, const AttentionPlan& plan) const {
    const int keys = lane_query() + row < static_cast<int>(plan.queries) ? plan.keys : 0;
    return elements_within<kChunk>(lane_key(), keys);
  }

  int sample, head;
  Span span;
  int query = 0, key = 0;
};

}  // namespace lightop::attention::gpu
