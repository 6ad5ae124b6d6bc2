// The ways to split one call across devices, which follow from its op's shardable axes.
#pragma once

#include "frame.h"

namespace lightop {

struct Split {
  // Each tensor's axis that is split. With kNone, an input is replicated and an output is a partial sum.
  std::vector<int> inputs, outputs;
  // The number of parts must divide this, so that each gets just the groups that it needs. Zero allows any.
  int64_t groups = 0;
};

namespace splits {

inline int from_start(int axis, int rank) { return axis < 0 ? axis + rank : axis; }

// The axis of `tensor` that matches the `index`-th of a run in `reference`, or kNone.
inline int matching_axis(const lightop_tensor& tensor, Place place, const lightop_tensor& reference, int index) {
  const int full_rank = place.kind == Place::kBroadcasts ? reference.rank : tensor.rank;
  const int axis = from_start(place.first_axis, full_rank) + index - (full_rank - tensor.rank);
  return place.kind == Place::kAt || (axis >= 0 && tensor.shape[axis] != 1) ? axis : kNone;
}

// The same where an op moves axes. Each has four bits of `order`.
inline int moved_axis(Place place, uint64_t order, int index) {
  if (place.kind == Place::kRestored) return order >> 4 * index & 15;
  int axis = 0;
  while (static_cast<int>(order >> 4 * axis & 15) != index) ++axis;
  return axis;
}

inline Split along(Frame& frame, const ShardSpec& shard, int index) {
  const lightop_tensor& reference = frame.input(shard.reference);
  auto axis_of = [&](const lightop_tensor& tensor, Place place) {
    if (tensor.dtype == LIGHTOP_NONE || place.kind == Place::kNowhere) return kNone;
    if (place.kind == Place::kReordered || place.kind == Place::kRestored) {
      return moved_axis(place, frame.attr(place.order_attr).integer, index);
    }
    return matching_axis(tensor, place, reference, index);
  };
  const int64_t extent = reference.shape[axis_of(reference, shard.inputs[shard.reference])];
  Split split;
  for (size_t i = 0; i < shard.inputs.size(); ++i) {
    const int axis = axis_of(frame.input(i), shard.inputs[i]);
    split.inputs.push_back(axis);
    if (shard.inputs[i].kind == Place::kGroups && axis != kNone && frame.input(i).shape[axis] != extent) {
      split.groups = frame.input(i).shape[axis];
    }
  }
  for (size_t i = 0; i < shard.outputs.size(); ++i) split.outputs.push_back(axis_of(frame.output(i), shard.outputs[i]));
  return split;
}

}  // namespace splits

// `frame` describes the whole tensors of a valid call, its outputs included.
inline std::vector<Split> list_splits(Frame& frame) {
  const OpSpec& op = frame.op();
  std::vector<Split> found;
  for (const ShardSpec& shard : op.shards) {
    if (frame.input(shard.reference).dtype == LIGHTOP_NONE) continue;
    const int rank = frame.input(shard.reference).rank;
    const int first = splits::from_start(shard.inputs[shard.reference].first_axis, rank);
    const int whole = op.whole_axis == kNone ? kNone : splits::from_start(frame.attr(op.whole_axis).integer, rank);
    const int count = shard.other_axes == kNone ? 1 : rank - shard.other_axes;
    for (int index = 0; index < count; ++index) {
      if (first + index != whole) found.push_back(splits::along(frame, shard, index));
    }
  }
  return found;
}

}  // namespace lightop
