// Sorts the slots of a call on the device.
#pragma once

#include "gemm/gpu/gemm.cuh"
#include "mlp/sorted_slots.h"

namespace lightop::mlp::gpu {

struct Routing : SortedSlots {
  Routing(const Tensor& topk_ids, const Tensor& topk_weights, int64_t experts, Launch& launch);
  void enqueue_sort(const Launch& launch) const;

  int blocks;
  // Between the sort's phases: for each expert, the slots that it has in each block, and in all.
  int *counts, *totals;
};

}  // namespace lightop::mlp::gpu
