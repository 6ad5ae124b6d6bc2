// The CPU's routing: the slots that name an expert, sorted by it, and within it in their own order.
#pragma once

#include <cmath>
#include <numeric>

#include "quant_gemm/cpu/batch.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

class SortedSlots {
 public:
  // Sorts at once, unless the launch is only sizing.
  SortedSlots(const Tensor& ids, int64_t experts, Launch& launch)
      : top_k_(ids.size(1)),
        experts_(experts),
        ids_(launch.take<int64_t>(ids.elements())),
        sorted_(launch.take<int64_t>(ids.elements())),
        ends_(launch.take<int64_t>(experts)) {
    if (launch.sizing()) return;
    const int64_t slots = ids.elements();
    std::fill_n(ends_, experts, 0);
    for (int64_t slot = 0; slot < slots; ++slot) {
      const int64_t at = token_of(slot) * ids.stride(0) + slot % top_k_ * ids.stride(1);
      ids_[slot] = ids.dtype() == LIGHTOP_INT32 ? ids.data<int32_t>()[at] : ids.data<int64_t>()[at];
      if (has_expert(slot)) ++ends_[ids_[slot]];
    }
    std::exclusive_scan(ends_, ends_ + experts, ends_, int64_t{0});
    for (int64_t slot = 0; slot < slots; ++slot) {
      if (has_expert(slot)) sorted_[ends_[ids_[slot]]++] = slot;
    }
  }

  int64_t token_of(int64_t slot) const { return slot / top_k_; }
  bool has_expert(int64_t slot) const { return ids_[slot] >= 0 && ids_[slot] < experts_; }
  // What a slot without an expert gives.
  float filler(int64_t slot) const { return ids_[slot] == kNoExpert ? 0 : NAN; }
  float weight_of(const StridedRows& topk_weights, int64_t slot) const {
    return topk_weights ? element_of(topk_weights, token_of(slot), slot % top_k_) : 1;
  }

  // Calls body(batch, slots), with the slot of each of the batch's rows.
  template <class Body>
  void for_each_batch(Body body) const {
    LIGHTOP_ISA::for_each_batch(ends_, experts_, [&](const Batch& batch) { body(batch, sorted_ + batch.first); });
  }

 private:
  int64_t top_k_, experts_;
  int64_t *ids_, *sorted_, *ends_;
};

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
