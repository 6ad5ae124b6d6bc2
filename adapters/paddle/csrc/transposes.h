// Removes the transposes, and the casts, that undo or repeat one another.
#pragma once

#include <map>

#include "editor.h"

namespace lightop::passes {

// Whether the uses of `old` can read `replacement` instead.
inline bool can_replace(Value old, Value replacement) {
  if (may_be_overwritten(old) || may_be_overwritten(replacement)) return false;
  // Paddle gives the variable of a program's or a block's output the output's name, so that must be a variable of the
  // block's own, which has no name yet.
  auto is_output = [](Value value) {
    const std::vector<Operation*> all = users(value);
    return std::any_of(all.begin(), all.end(),
                       [](Operation* op) { return is_any(op, {"fetch", "builtin.shadow_output", "cf.yield"}); });
  };
  if (!is_output(old)) return true;
  const Operation* source = producer(replacement);
  return source && source->GetParent() == producer(old)->GetParent() && !is_output(replacement) &&
         !is_any(source, {"data", "feed", "builtin.parameter"});
}

// The value that `op` restores by undoing the op before it, or null.
inline Value restored_by(const Operation* op) {
  const Value between = op->operand_source(0);
  const Operation* before = producer(between);
  if (kind(before) != kind(op) || may_be_overwritten(between)) return {};
  const Value original = before->operand_source(0);
  if (kind(op) == "cast") {
    const DataType dtype = dtype_of(original);
    const bool is_exact =
        dtype_of(between) == DataType::FLOAT32 && (dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16);
    return is_exact && dtype_of(op->result(0)) == dtype ? original : Value();
  }
  const Ints both = permuted(permutation(before), permutation(op));
  return std::is_sorted(both.begin(), both.end()) ? original : Value();
}

inline void cancel_inverses(Editor& editor) {
  std::map<std::tuple<const pir::Block*, const void*, Ints>, Value> transposed;
  for (Operation* op : editor.ops()) {
    if (!is_any(op, {"transpose", "cast"})) continue;
    const Value x = op->operand_source(0), y = op->result(0);
    Value equal = restored_by(op);
    if (!equal && kind(op) == "transpose" && !may_be_overwritten(x)) {
      equal = transposed.try_emplace({op->GetParent(), x.impl(), permutation(op)}, y).first->second;
    }
    if (equal && equal != y && can_replace(y, equal)) y.ReplaceAllUsesWith(equal);
  }
  editor.erase_unused();
}

// Whether the op only reads extents of an NCHW image, and those are neighbours in NHWC too.
inline bool reads_extents_in_any_layout(const Operation* op) {
  if (!is_shape(op)) return false;
  for (const Operation* user : users(op->result(0))) {
    const std::optional<ShapeSlice> slice = as_shape_slice(user);
    if (!slice || slice->first >= slice->end || (slice->first < 2 && slice->end != slice->first + 1)) return false;
  }
  return true;
}

// An image need not be transposed back just to be measured.
inline void read_extents_before_transposes(Editor& editor) {
  for (Operation* op : editor.ops()) {
    if (!reads_extents_in_any_layout(op) || permutation(producer(op->operand_source(0))) != kToNchw) continue;
    const Value nhwc = producer(op->operand_source(0))->operand_source(0);
    if (may_be_overwritten(nhwc) || may_be_overwritten(op->operand_source(0))) continue;
    for (Operation* user : users(op->result(0))) {
      const ShapeSlice slice = *as_shape_slice(user);
      editor.insert_before(user);
      user->operand(1).set_source(editor.int_array({kToNchw[slice.first]}));
      user->operand(2).set_source(editor.int_array({kToNchw[slice.first] + slice.end - slice.first}));
    }
    op->operand(0).set_source(nhwc);
  }
  editor.erase_unused();
}

// An image of one pixel is the same in both layouts, so changing its layout moves nothing.
inline bool is_one_pixel(const Ints& nchw_shape) {
  return nchw_shape[1] > 0 && nchw_shape[2] == 1 && nchw_shape[3] == 1;
}

inline void reshape_single_pixels(Editor& editor) {
  for (Operation* op : editor.ops()) {
    const Ints order = permutation(op);
    if (order != kToNchw && order != kToNhwc) continue;
    const Value x = op->operand_source(0), y = op->result(0);
    if (!is_one_pixel(shape_of(order == kToNchw ? y : x)) || may_be_overwritten(x) || may_be_overwritten(y)) continue;
    Ints target = shape_of(y);
    target[0] = 0;  // keeps the batch size
    editor.insert_before(op);
    y.ReplaceAllUsesWith(editor.reshape(x, target, y.type()));
  }
  editor.erase_unused();
}

}  // namespace lightop::passes
