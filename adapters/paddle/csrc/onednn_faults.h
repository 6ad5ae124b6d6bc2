// Steers a CPU program clear of the faults in Paddle's use of oneDNN. A pass cannot tell whether oneDNN is on.
#pragma once

#include "nhwc_forms.h"

namespace lightop::passes {

// With oneDNN, one op whose data format has channels last makes Paddle permute the results of custom ops. So in such
// a model those ops first become channels first, and most then join a region like any other.
inline void put_channels_first(Editor& editor) {
  static const Names take_either{"batch_norm",
                                 "batch_norm_",
                                 "bicubic_interp",
                                 "bilinear_interp",
                                 "channel_shuffle",
                                 "conv2d",
                                 "conv2d_transpose",
                                 "conv3d",
                                 "conv3d_transpose",
                                 "depthwise_conv2d",
                                 "depthwise_conv2d_transpose",
                                 "group_norm",
                                 "lp_pool2d",
                                 "lrn",
                                 "nearest_interp",
                                 "pad3d",
                                 "pixel_shuffle",
                                 "pixel_unshuffle",
                                 "pool2d",
                                 "pool3d",
                                 "prelu",
                                 "temporal_shift",
                                 "trilinear_interp"};
  for (Operation* op : editor.ops_at_any_depth()) {
    const std::string format = text(op, "data_format");
    if (!is_any(op, take_either) || (format != "NHWC" && format != "NDHWC")) continue;
    op->set_attribute("data_format", editor.builder().str_attr(format == "NHWC" ? "NCHW" : "NCDHW"));
    Value y = op->result(0);
    const int64_t rank = shape_of(y).size();
    if (rank < 3) continue;
    Ints to_first{0, rank - 1}, to_last{0};
    for (int64_t axis = 1; axis < rank - 1; ++axis) to_first.push_back(axis), to_last.push_back(axis + 1);
    to_last.push_back(1);
    editor.insert_before(op);
    const int images = kind(op) == "prelu" && text(op, "mode") == "element" ? 2 : 1;
    for (int i = 0; i < images; ++i) op->operand(i).set_source(editor.transpose(op->operand_source(i), to_first));
    y.set_type(editor.permuted_type(y, to_first));
    editor.builder().SetInsertionPointAfter(op);
    const Value restored = editor.transpose(y, to_last);
    y.ReplaceUsesWithIf(restored, [&](pir::OpOperand use) { return use.owner() != producer(restored); });
  }
}

// That state outlasts a run, so a stock predictor on the same thread would pass it on.
inline void begin_with_channels_first(Editor& editor) {
  const std::string name = "custom_op.lightop_nhwc_clear_flag";
  const std::vector<Operation*> ops = editor.ops();
  const auto input = std::find_if(
      ops.begin(), ops.end(), [](Operation* op) { return is_any(op, {"data", "feed"}) && is_tensor(op->result(0)); });
  if (input == ops.end() || std::any_of(ops.begin(), ops.end(), [&](Operation* op) { return kind(op) == name; }))
    return;
  editor.builder().SetInsertionPointAfter(*input);
  editor.add(name, {(*input)->result(0)}, {}, {editor.tensor_type({0, 0, 0, 0}, DataType::FLOAT32)});
}

// Paddle 3.3's new executor fails on every resize that it gives to oneDNN. A legacy model runs on that executor only
// for the sake of these passes, so the resizes outside regions are taken over too.
inline void keep_resizes_from_onednn(Editor& editor) {
  for (Operation* op : editor.ops_at_any_depth()) {
    if (!is_resize(op) || !is_image(op->result(0)) || dtype_of(op->result(0)) != DataType::FLOAT32) continue;
    editor.insert_before(op);
    op->result(0).ReplaceAllUsesWith(add_resize(editor, op, op->operand_source(0), "NCHW", op->result(0).type()));
    editor.erase({op});
  }
}

// Paddle 3.3 crashes when it fuses a leaky ReLU into a convolution that was left to it. It never fuses a PReLU.
inline void keep_leaky_relus_from_convolutions(Editor& editor) {
  std::set<Value> fusable;
  for (Operation* op : editor.ops_at_any_depth()) {
    const Values operands = op->operands_source();
    const bool follows = std::any_of(operands.begin(), operands.end(), [&](Value x) { return fusable.count(x); });
    const bool passes_on = is_batch_norm(op) || is_any(op, {"add", "builtin.combine", "concat"});
    if (is_convolution(op) || (follows && passes_on)) fusable.insert(op->result(0));
    if (!follows || kind(op) != "leaky_relu" || dtype_of(operands[0]) != DataType::FLOAT32) continue;
    const Value slope = editor.add_parameter({static_cast<float>(number(op, "negative_slope"))}, {1});
    const pir::AttributeMap attributes{{"data_format", editor.builder().str_attr("NCHW")},
                                       {"mode", editor.builder().str_attr("all")}};
    editor.insert_before(op);
    op->result(0).ReplaceAllUsesWith(
        editor.add("pd_op.prelu", {operands[0], slope}, attributes, {op->result(0).type()})->result(0));
    editor.erase({op});
  }
}

// Paddle takes the conversion of a oneDNN result for a copy, and lets the next op overwrite it. Unless the result is
// blocked, as after oneDNN's convolutions but not after ours, it is no copy, and its other readers get wrong numbers.
// Paddle leaves alone an op that claims to be in place already, and still gives it a result of its own.
inline void keep_images_from_being_overwritten(Editor& editor) {
  for (Operation* op : editor.ops_at_any_depth()) {
    if (op->num_operands() == 0 || !is_image(op->operand_source(0))) continue;
    const bool writes_nothing = is_any(op, {"flatten", "reshape", "squeeze", "unsqueeze"});
    const bool has_in_place_form = static_cast<bool>(editor.context()->GetRegisteredOpInfo(op->name() + "_"));
    if (has_in_place_form && !writes_nothing) op->set_attribute("is_inplace", editor.builder().bool_attr(true));
  }
}

}  // namespace lightop::passes
