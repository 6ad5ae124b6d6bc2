// Recognises reshape, transpose, reshape as a channel shuffle, whose layout and extents the passes can follow.
#pragma once

#include "editor.h"

namespace lightop::passes {

// An entry of a reshape's target: a number, or else the extent of an axis of a tensor.
struct TargetEntry {
  int64_t number;
  Value tensor;
  int64_t axis;
};

inline std::optional<TargetEntry> target_entry(Value scalar) {
  const Operation* op = producer(scalar);
  if (const auto value = constant_scalar(scalar)) return TargetEntry{static_cast<int64_t>(*value), {}, 0};
  const DataType dtype = dtype_of(scalar);
  if (dtype != DataType::INT32 && dtype != DataType::INT64) return {};
  if (is_any(op, {"cast", "reshape"})) return target_entry(op->operand_source(0));
  const std::optional<ShapeSlice> slice = as_shape_slice(op);
  if (!slice || slice->end != slice->first + 1) return {};
  return TargetEntry{0, slice->tensor, slice->first};
}

// Whether the reshape certainly gives [N, ...channels, H, W], with N, H and W those of the image x.
inline bool regroups_channels(const Operation* reshape, Value x, const Ints& channels) {
  std::vector<TargetEntry> target;
  for (const int64_t number : constant_ints(reshape->operand_source(1)).value_or(Ints{})) {
    target.push_back({number, {}, 0});
  }
  const Operation* list = producer(reshape->operand_source(1));
  if (kind(list) == "stack") list = producer(list->operand_source(0));
  for (const Value scalar : kind(list) == "builtin.combine" ? list->operands_source() : std::vector<Value>{}) {
    const std::optional<TargetEntry> entry = target_entry(scalar);
    if (!entry) return false;
    target.push_back(*entry);
  }
  if (target.size() != channels.size() + 3) return false;
  // There is at most one -1, and it is right if all the others are.
  auto is = [](const TargetEntry& entry, int64_t extent) {
    return !entry.tensor && (entry.number == kUnknown || entry.number == extent);
  };
  auto keeps = [&](const TargetEntry& entry, int64_t axis) {
    if (entry.tensor) return entry.tensor == x && entry.axis == axis;
    return is(entry, shape_of(x)[axis]) || (axis == 0 && entry.number == 0);
  };
  return keeps(target[0], 0) && keeps(target[target.size() - 2], 2) && keeps(target.back(), 3) &&
         std::equal(channels.begin(), channels.end(), target.begin() + 1,
                    [&](int64_t extent, const TargetEntry& entry) { return is(entry, extent); });
}

inline void recognise_channel_shuffles(Editor& editor) {
  for (Operation* op : editor.ops()) {
    if (permutation(op) != Ints{0, 2, 1, 3, 4}) continue;
    Operation *before = producer(op->operand_source(0)), *after = only_user(op->result(0));
    if (kind(before) != "reshape" || kind(after) != "reshape" || only_user(before->result(0)) != op) continue;
    const Value x = before->operand_source(0);
    const int64_t groups = shape_of(before->result(0)).at(1), channels = is_image(x) ? shape_of(x)[1] : kUnknown;
    if (groups < 1 || channels < 1 || channels % groups != 0 || may_be_overwritten(x)) continue;
    if (!regroups_channels(before, x, {groups, channels / groups}) || !regroups_channels(after, x, {channels}))
      continue;
    editor.insert_before(after);
    const pir::AttributeMap attributes{{"groups", editor.builder().int32_attr(groups)},
                                       {"data_format", editor.builder().str_attr("NCHW")}};
    after->result(0).ReplaceAllUsesWith(editor.add("pd_op.channel_shuffle", {x}, attributes, {x.type()})->result(0));
  }
  editor.erase_unused();
}

}  // namespace lightop::passes
