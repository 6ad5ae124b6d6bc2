// What the routing kernels of every device share.
//
// Experts are ranked by keys: their scores plus the bias, or just their logits where that gives the same order. Ties go
// to the lower id, and NaN ranks first, so a row's ids are always different experts.
//
// A weight is scale * score / divisor. The divisor is the sum of the chosen scores if they are normalised, else that of
// all for a softmax, else one.
#pragma once

#include <cfloat>
#include <cmath>

#include "generated/route_score_enum.h"
#include "runtime/rows.h"

namespace lightop::router {

// The key of what has been chosen, or is outside the chosen groups. Every other key is larger.
constexpr float kTaken = -INFINITY;

LIGHTOP_HOST_DEVICE float rankable(float key) { return key != key ? INFINITY : key < -FLT_MAX ? -FLT_MAX : key; }

struct Weighting {
  template <class Args>
  explicit Weighting(const Args& args)
      : logits(args.logits),
        rows(args.logits.rows()),
        experts(args.logits.width()),
        top_k(args.topk_ids.width()),
        is_softmax(args.score == RouteScore::kSoftmax),
        normalizes(args.normalize),
        scale(args.scale) {}

  LIGHTOP_HOST_DEVICE bool divides_by_all() const { return is_softmax && !normalizes; }
  LIGHTOP_HOST_DEVICE bool divides() const { return is_softmax || normalizes; }
  // Sigmoids may all be zero.
  LIGHTOP_HOST_DEVICE float divisor(float sum) const { return is_softmax ? sum : normalizes ? sum + 1e-20f : 1; }
  LIGHTOP_HOST_DEVICE bool is_expert(int64_t id) const { return id >= 0 && id < experts; }

  StridedRows logits;
  int64_t rows, experts, top_k;
  bool is_softmax, normalizes;
  float scale;
};

struct Grouping {
  template <class Args>
  explicit Grouping(const Args& args)
      : count(args.top_groups > 0 && args.top_groups < args.groups ? args.groups : 0),
        chosen(args.top_groups),
        size(args.logits.width() / args.groups),
        adds_two(args.group_top_k == 2) {}

  LIGHTOP_HOST_DEVICE float key_of(const float* keys, int64_t group) const {
    float first = kTaken, second = kTaken;
    for (int64_t i = 0; i < size; ++i) {
      const float key = keys[group * size + i], lower = key < first ? key : first;
      second = lower > second ? lower : second, first = key > first ? key : first;
    }
    return rankable(adds_two ? first + second : first);
  }

  int64_t count;  // zero if every group is open
  int64_t chosen, size;
  bool adds_two;
};

LIGHTOP_HOST_DEVICE int64_t id_at(const StridedRows& ids, int64_t row, int64_t slot) {
  return reinterpret_cast<const int64_t*>(ids.data)[ids.row_offset(row) + slot * ids.column_stride];
}

}  // namespace lightop::router
