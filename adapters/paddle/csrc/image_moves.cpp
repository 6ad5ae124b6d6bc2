// Gives NHWC forms to two ways of moving an image's values, which exporters spell in several ops: padding, and turning
// its pixels into tokens or back. Like a fused convolution, each then stands between transposes for the layout pass.
#include "product_chain.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

struct Padding {
  Value image;
  Ints pads;  // top, bottom, left, right
  std::string mode;
  double value;
};

bool adds_or_drops_depth(const Operation* op, const char* name) {
  return kind(op) == name && constant_ints(op->operand_source(1)) == Ints{2};
}

// Of an NCHW image, if `last` ends one. Paddle pads two axes as three, unless it was given pads for all four.
std::optional<Padding> padding_ending_in(const Operation* last) {
  if (kind(last) == "pad") {
    const Ints pads = numbers(last, "paddings");
    const std::optional<double> value = constant_scalar(last->operand_source(1));
    if (!value || pads.size() != 8 || Ints(pads.begin(), pads.begin() + 4) != Ints(4, 0)) return {};
    return Padding{last->operand_source(0), {pads.begin() + 4, pads.end()}, "constant", *value};
  }
  if (!adds_or_drops_depth(last, "squeeze")) return {};
  const Operation* pad = producer(last->operand_source(0));
  if (kind(pad) != "pad3d" || text(pad, "data_format") != "NCDHW" || only_user(pad->result(0)) != last) return {};
  const Operation* first = producer(pad->operand_source(0));
  const Ints pads = constant_ints(pad->operand_source(1)).value_or(Ints{});
  if (!adds_or_drops_depth(first, "unsqueeze") || only_user(first->result(0)) != pad) return {};
  if (pads.size() != 6 || pads[4] != 0 || pads[5] != 0) return {};
  return Padding{first->operand_source(0), permuted(pads, {2, 3, 0, 1}), text(pad, "mode"), number(pad, "pad_value")};
}

bool join_convolution(const Padding& padding, Value padded, Editor& editor) {
  Operation* conv = only_user(padded);
  if (!is_convolution(conv) || conv->operand_source(0) != padded || text(conv, "data_format") != "NCHW") return false;
  std::optional<Window> window = window_of(conv);
  if (!window || window->same || padding.mode != "constant" || padding.value != 0) return false;
  for (size_t side = 0; side < window->pads.size(); ++side) window->pads[side] += padding.pads[side];
  conv->set_attribute("paddings", editor.int32_array(window->pads));
  conv->set_attribute("padding_algorithm", editor.builder().str_attr("EXPLICIT"));
  conv->operand(0).set_source(padding.image);
  return true;
}

void swap_padding(Operation* last, Editor& editor) {
  const std::optional<Padding> padding = padding_ending_in(last);
  if (!padding || !is_image(padding->image) || !is_float32(padding->image) || std::isnan(padding->value)) return;
  Value padded = last->result(0);
  if (may_be_overwritten(padding->image) || may_be_overwritten(padded)) return;
  if (*std::min_element(padding->pads.begin(), padding->pads.end()) < 0) return;
  if (join_convolution(*padding, padded, editor)) return;
  editor.insert_before(last);
  const pir::AttributeMap attributes{{"pads", editor.int32_array(padding->pads)},
                                     {"mode", editor.builder().str_attr(padding->mode)},
                                     {"value", editor.builder().float_attr(padding->value)}};
  const Operation* pad = editor.add("custom_op.lightop_nhwc_pad", {editor.transpose(padding->image, kToNhwc)},
                                    attributes, {editor.permuted_type(padded, kToNhwc)});
  padded.ReplaceAllUsesWith(editor.transpose(pad->result(0), kToNchw));
}

const Ints kSwapTokensAndChannels{0, 2, 1};

// The target of a reshape or flatten from `from` axes to `to`, as a tensor. Null for any other op.
Value target_of(Operation* op, size_t from, size_t to, Editor& editor) {
  if (!is_any(op, {"flatten", "reshape"}) || !is_float32(op->result(0))) return {};
  const Value x = op->operand_source(0), y = op->result(0);
  if (shape_of(x).size() != from || shape_of(y).size() != to || may_be_overwritten(x) || may_be_overwritten(y))
    return {};
  editor.insert_before(op);
  if (kind(op) == "flatten") return number(op, "start_axis") == 2 ? editor.int_array({0, 0, -1}) : Value();
  return is_tensor(op->operand_source(1)) && !may_be_overwritten(op->operand_source(1)) ? op->operand_source(1)
                                                                                        : Value();
}

Value add_regrouping(Value x, Value target, pir::Type type, Editor& editor) {
  return editor.add("custom_op.lightop_nhwc_regroup", {x, target}, {}, {type})->result(0);
}

void swap_tokens_to_image(Operation* reshape, Editor& editor) {
  const Operation* swap = kind(reshape) == "reshape" ? producer(reshape->operand_source(0)) : nullptr;
  if (permutation(swap) != kSwapTokensAndChannels || may_be_overwritten(swap->operand_source(0))) return;
  const Value target = target_of(reshape, 3, 4, editor);
  if (!target) return;
  Value image = reshape->result(0);
  const Value nhwc = add_regrouping(swap->operand_source(0), target, editor.permuted_type(image, kToNhwc), editor);
  image.ReplaceAllUsesWith(editor.transpose(nhwc, kToNchw));
}

void swap_image_to_tokens(Operation* swap, Editor& editor) {
  if (permutation(swap) != kSwapTokensAndChannels) return;
  Operation* reshape = producer(swap->operand_source(0));
  const Value target = target_of(reshape, 4, 3, editor);
  if (!target) return;
  Value image = reshape->operand_source(0), tokens = swap->result(0);
  // An activation of the tokens goes first, where a convolution can take it in.
  if (Operation* next = only_user(tokens); activation_of(next, tokens) && next->num_operands() == 1) {
    image = editor.add(next->name(), {image}, next->attributes(), {image.type()})->result(0);
    next->result(0).ReplaceAllUsesWith(tokens);
    editor.erase({next});
  }
  editor.insert_before(swap);
  tokens.ReplaceAllUsesWith(add_regrouping(editor.transpose(image, kToNhwc), target, tokens.type(), editor));
}

}  // namespace

void swap_image_moves(Editor& editor) {
  for (Operation* op : editor.ops()) swap_padding(op, editor), swap_tokens_to_image(op, editor);
  std::vector<Operation*> transposes = editor.ops();
  auto is_other = [](const Operation* op) { return kind(op) != "transpose" || op->result(0).use_empty(); };
  transposes.erase(std::remove_if(transposes.begin(), transposes.end(), is_other), transposes.end());
  for (Operation* op : transposes) swap_image_to_tokens(op, editor);
}

}  // namespace lightop::passes
