// Patches of the logits' gradient, which are written out only where a bias needs them.
#pragma once

#include "attention/corner.cuh"

namespace lightop::gpu {

static __device__ __noinline__ void store_any_halves(char* address, ElementSet elements, uint4 words) {
  store_some(address, LIGHTOP_FLOAT16, elements, RawChunk<kChunk>{{words.x, words.y, words.z, words.w}});
}

// Calls whole(words, address) for each of the lane's rows, or ragged(words, address, elements) where that will not do.
template <class Whole, class Ragged>
LIGHTOP_DEVICE void for_each_stored_row(PackedPatch& patch, const Corner& corner, const AttentionBackwardPlan& plan,
                                        Whole whole, Ragged ragged) {
  const HeadRows& rows = plan.grad_logits;
  char* first = rows.address(corner.sample, corner.head, corner.lane_query()) + 2 * corner.lane_key();
  if (plan.grad_logits_are_padded || (plan.grad_logits_are_aligned && corner.is_inside(plan))) {
    unrolled<kLaneRows>([&](int row) { whole(patch.words[row], first + row * rows.row_bytes); });
  } else {
    unrolled<kLaneRows>(
        [&](int row) { ragged(patch.words[row], first + row * rows.row_bytes, corner.existing_keys(row, plan)); });
  }
}

LIGHTOP_DEVICE void store_patch(PackedPatch patch, const Corner& corner, const AttentionBackwardPlan& plan) {
  for_each_stored_row(
      patch, corner, plan, [](uint32_t* words, char* address) { store_words<4>(address, words); },
      [](uint32_t* words, char* address, ElementSet elements) {
        store_any_halves(address, elements, {words[0], words[1], words[2], words[3]});
      });
}

LIGHTOP_DEVICE PackedPatch load_patch(const Corner& corner, const AttentionBackwardPlan& plan) {
  PackedPatch patch;
  for_each_stored_row(
      patch, corner, plan, [](uint32_t* words, char* address) { load_words<4>(address, words); },
      [](uint32_t* words, char* address, ElementSet elements) {
        const RawChunk<kChunk> raw = load_some<kChunk>(address, LIGHTOP_FLOAT16, elements);
        unrolled<4>([&](int i) { words[i] = raw.words[i]; });
      });
  return patch;
}

}  // namespace lightop::gpu
