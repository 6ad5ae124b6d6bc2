// The slots of a call of the experts, sorted by expert. Slot token * top_k + choice becomes one row of the products.
// An expert's rows keep the order of their slots, which is the order in which its weights' gradients are summed.
#pragma once

#include "mlp/problem.h"
#include "runtime/launch.h"

namespace lightop::mlp {

// What a slot has in place of an expert, and of a row.
constexpr int kNoExpert = -1, kBadId = -2;

struct ExpertIds {
  explicit ExpertIds(const Tensor& ids)
      : data(ids.data()), token_stride(ids.stride(0)), choice_stride(ids.stride(1)), dtype(ids.dtype()) {}

  LIGHTOP_HOST_DEVICE int expert(int token, int choice, int experts) const {
    const int64_t at = token * token_stride + choice * choice_stride;
    const int64_t id = dtype == LIGHTOP_INT64 ? reinterpret_cast<const int64_t*>(data)[at]
                                              : reinterpret_cast<const int32_t*>(data)[at];
    return id >= kNoExpert && id < experts ? id : kBadId;
  }

  const char* data;
  int64_t token_stride, choice_stride;
  Dtype dtype;
};

// It takes its arrays from the workspace, and each device fills them in its own way.
struct SortedSlots {
  SortedSlots(const Tensor& topk_ids, const Tensor& topk_weights, int64_t expert_count, Launch& launch)
      : ids(topk_ids),
        slot_weights(MatrixView::of(topk_weights)),
        top_k(topk_ids.size(1)),
        slot_count(topk_ids.elements()),
        experts(expert_count),
        starts(launch.take<int>(expert_count + 1)),
        rows(launch.take<int>(slot_count)),
        slots(launch.take<int>(slot_count)),
        tokens(launch.take<int>(slot_count)),
        weights(launch.take<float>(slot_count)) {}

  // With `gathers`, A has a row for each token, and not for each sorted slot.
  Groups groups(Groups::Axis axis, bool gathers) const { return {axis, experts, slot_count, starts, gathers, tokens}; }

  ExpertIds ids;
  MatrixView slot_weights;
  int top_k, slot_count, experts;
  int* starts;  // each expert's first row, and then the end of the last one's
  int* rows;    // of each slot
  // For each row.
  int *slots, *tokens;
  float* weights;
};

}  // namespace lightop::mlp
