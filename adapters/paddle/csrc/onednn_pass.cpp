// Gives the ops that lightop has left, and that oneDNN runs faster than Paddle's plain kernels, to onednn_ops.cpp.
#include <map>

#include "rewrites.h"

namespace lightop::passes {
namespace {

void swap_matmul(Operation* op, Editor& editor) {
  const Value a = op->operand_source(0), b = op->operand_source(1);
  if (shape_of(a).size() < 2 || shape_of(b).size() < 2) return;
  pir::Builder& builder = editor.builder();
  editor.replace(op, "onednn_matmul", {a, b},
                 {{"transpose_a", builder.bool_attr(flag(op, "transpose_x"))},
                  {"transpose_b", builder.bool_attr(flag(op, "transpose_y"))}});
}

void swap_convolution(Operation* op, Editor& editor) {
  const std::optional<Window> window = window_of(op);
  const bool transposed = is_any(op, {"conv2d_transpose", "conv3d_transpose"});
  if (!window || !(number(op, "groups") >= 1)) return;
  Ints pads = window->pads;
  if (transposed) {
    const Ints size = op->num_operands() > 2 ? constant_ints(op->operand_source(2)).value_or(Ints{kUnknown})
                                             : numbers(op, "output_size");
    if (window->same || !size.empty()) return;
    const Ints extra = numbers(op, "output_padding");
    for (size_t axis = 0; axis < extra.size(); ++axis) pads.at(2 * axis + 1) -= extra[axis];
  }
  pir::Builder& builder = editor.builder();
  editor.replace(op, "onednn_convolution", {op->operand_source(0), op->operand_source(1)},
                 {{"strides", editor.int32_array(window->strides)},
                  {"dilations", editor.int32_array(window->dilations)},
                  {"pads", editor.int32_array(pads)},
                  {"groups", builder.int32_attr(number(op, "groups"))},
                  {"same", builder.bool_attr(window->same)},
                  {"transposed", builder.bool_attr(transposed)},
                  {"channels_last", builder.bool_attr(Names{"NHWC", "NDHWC"}.count(text(op, "data_format")))},
                  {"weight_is_constant", builder.bool_attr(editor.is_constant(op->operand_source(1)))}});
}

void swap_activation(Operation* op, Editor& editor) {
  // oneDNN's numbers for them.
  enum { kRelu = 32, kTanh, kElu, kHardsigmoid = 40, kSigmoid, kGeluTanh = 43, kSwish, kClip = 46 };
  enum { kGelu = 49, kMish = 51, kHardswish };
  struct Eltwise {
    int algorithm;
    double alpha = 0, beta = 0;
  };
  constexpr double kMishIsLinearFrom = 20;  // to within float32 rounding
  std::map<std::string, Eltwise> known{{"elu", {kElu, number(op, "alpha")}},
                                       {"gelu", {flag(op, "approximate") ? kGeluTanh : kGelu}},
                                       {"hardsigmoid", {kHardsigmoid, number(op, "slope"), number(op, "offset")}},
                                       {"hardswish", {kHardswish, 1.0 / 6, 0.5}},
                                       {"leaky_relu", {kRelu, number(op, "negative_slope")}},
                                       {"relu", {kRelu}},
                                       {"relu6", {kClip, 0, 6}},
                                       {"sigmoid", {kSigmoid}},
                                       {"silu", {kSwish, 1}},
                                       {"swish", {kSwish, 1}},
                                       {"tanh", {kTanh}}};
  if (number(op, "lambda") >= kMishIsLinearFrom) known["mish"] = {kMish};
  const auto found = known.find(kind(op));
  if (found == known.end() || std::isnan(found->second.alpha + found->second.beta)) return;
  pir::Builder& builder = editor.builder();
  editor.replace(op, "onednn_activation", {op->operand_source(0)},
                 {{"algorithm", builder.int32_attr(found->second.algorithm)},
                  {"alpha", builder.float_attr(found->second.alpha)},
                  {"beta", builder.float_attr(found->second.beta)}});
}

}  // namespace

void call_onednn_on_plain_memory(Editor& editor) {
  for (Operation* op : editor.ops()) {
    if (op->num_results() != 1 || dtype_of(op->result(0)) != DataType::FLOAT32) continue;
    if (kind(op) == "matmul") {
      swap_matmul(op, editor);
    } else if (is_convolution(op) || is_any(op, {"conv2d_transpose", "conv3d", "conv3d_transpose"})) {
      swap_convolution(op, editor);
    } else if (is_unary(op) && !is_small(op->result(0))) {
      swap_activation(op, editor);
    }
  }
}

}  // namespace lightop::passes
