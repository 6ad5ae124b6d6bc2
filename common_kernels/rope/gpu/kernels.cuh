// The ways that a GPU takes a rotary embedding, and what they share.
#pragma once

#include "gpu/column_sums.cuh"
#include "rope/problem.h"

namespace lightop::rope::gpu {

using namespace lightop::gpu;

constexpr int kPartialRowMultiple = 8;

// One head, an element at a time.
struct Row {
  LIGHTOP_DEVICE Row(const Heads& tensor, int64_t sample, int64_t position, int64_t head)
      : data(tensor.address(sample, position, head)), stride(tensor.column_stride), dtype(tensor.dtype) {}

  LIGHTOP_DEVICE float operator[](int64_t column) const {
    return unpack(load_whole<1>(data + column * stride, dtype), dtype)[0];
  }
  LIGHTOP_DEVICE void set(int64_t column, float value) const {
    if (dtype != LIGHTOP_NONE) store_whole(data + column * stride, dtype, pack(Chunk<1>{value}, dtype));
  }

  char* data;
  int64_t stride;
  Dtype dtype;
};

LIGHTOP_DEVICE int64_t partner_of(const Settings& p, int64_t column) {
  const int64_t half = p.rotary / 2;
  return p.interleaved ? column ^ 1 : column < half ? column + half : column - half;
}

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
