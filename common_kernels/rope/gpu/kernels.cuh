// The two ways that a GPU takes a rotary embedding, and what they share.
#pragma once

#include "gpu/column_sums.cuh"
#include "rope/problem.h"

namespace lightop::rope::gpu {

using namespace lightop::gpu;

constexpr int kPartialRowMultiple = 8;

struct DeviceSide {
  Heads source, target, saved;
  Vector weight;
  ColumnSum grad_weight;
};

// The choice of kernel depends on addresses, which the workspace must not. So both get the same partial rows.
struct DeviceSides {
  DeviceSides(const Problem& problem, Launch& launch);

  bool has_sums() const { return each[0].grad_weight || each[1].grad_weight; }
  void finish_sums(int64_t rows, int64_t depth, const Launch& launch) const {
    finish_column_sums({each[0].grad_weight, each[1].grad_weight}, rows, depth, launch);
  }

  DeviceSide each[kSides];
  int64_t partial_rows;
};

// False, with nothing done, unless all rows are dense and aligned, and both the rotated part and the rest are whole
// pairs of chunks.
bool try_resident(const Problem& problem, const DeviceSides& sides, const Launch& launch);

void enqueue_baseline(const Problem& problem, const DeviceSides& sides, const Launch& launch);

}  // namespace lightop::rope::gpu
