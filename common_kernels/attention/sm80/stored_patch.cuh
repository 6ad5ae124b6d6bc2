// Patches of the logits' gradient, which are written out, always whole, only where a bias needs them.
#pragma once

#include "attention/sm80/corner.cuh"

namespace lightop::attention::gpu {

LIGHTOP_DEVICE char* stored_row(const Corner& corner, int row, const AttentionBackwardPlan& plan) {
  const HeadRows& rows = plan.grad_logits;
  return rows.address(corner.sample, corner.head, corner.lane_query()) + 2 * corner.lane_key() + row * rows.row_bytes;
}

LIGHTOP_DEVICE void store_patch(const PackedPatch& patch, const Corner& corner, const AttentionBackwardPlan& plan) {
  unrolled<kLaneRows>([&](int row) { store_words<4>(stored_row(corner, row, plan), patch.words[row]); });
}

// Past the end it gives the last patch. After a branch the compiler would copy the loaded registers, and so wait.
LIGHTOP_DEVICE PackedPatch load_patch(Corner corner, const AttentionBackwardPlan& plan) {
  corner.query = min(corner.query, (static_cast<int>(plan.queries) - 1) & -kPatch);
  corner.key = min(corner.key, (static_cast<int>(plan.keys) - 1) & -kPatch);
  PackedPatch patch;
  unrolled<kLaneRows>([&](int row) { load_words<4>(stored_row(corner, row, plan), patch.words[row]); });
  return patch;
}

}  // namespace lightop::attention::gpu
