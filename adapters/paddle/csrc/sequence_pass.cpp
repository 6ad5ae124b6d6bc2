// Joins packed convolutions on the CPU, each of which is the only reader of the one before, into sequence_op.cpp's op.
#include "planned_call.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

enum ConvOperand { kConvInput, kConvWeight, kConvBias, kConvResidual };

bool is_packed_convolution(const Operation* op) {
  return kind(op).rfind("custom_op.lightop_conv2d_packed", 0) == 0 && number(op, "channel_axis") == -1 &&
         is_float32(op->operand_source(kConvInput)) && is_float32(op->operand_source(kConvWeight)) &&
         !may_be_overwritten(op->operand_source(kConvInput));
}

// Only the last may have a residual.
std::vector<Operation*> sequence_from(Operation* first) {
  std::vector<Operation*> layers{first};
  while (!is_present(layers.back()->operand_source(kConvResidual))) {
    const Value y = layers.back()->result(0);
    Operation* next = only_user(y);
    if (!is_packed_convolution(next) || next->operand_source(kConvInput) != y) break;
    layers.push_back(next);
  }
  return layers;
}

void join(const std::vector<Operation*>& layers, Editor& editor) {
  std::vector<Value> parameters;
  Ints integers;
  std::vector<pir::Attribute> reals;
  for (const Operation* layer : layers) {
    parameters.push_back(layer->operand_source(kConvWeight));
    if (is_present(layer->operand_source(kConvBias))) parameters.push_back(layer->operand_source(kConvBias));
    for (const AttrSpec& attr : declared_op("conv2d_packed").attrs) {
      const bool is_given = layer->HasAttribute(attr.name), is_real = attr.kind == AttrKind::kFloat;
      integers.push_back(is_given && !is_real ? number(layer, attr.name) : attr.default_integer);
      reals.push_back(editor.builder().float_attr(is_given && is_real ? number(layer, attr.name) : attr.default_real));
    }
  }
  editor.insert_before(layers.back());
  editor.replace(
      layers.back(), "conv2d_sequence",
      {layers[0]->operand_source(kConvInput), layers.back()->operand_source(kConvResidual), editor.combine(parameters)},
      {{"layers", editor.builder().int32_attr(layers.size())},
       {"integers", editor.int64_array(integers)},
       {"reals", editor.builder().array_attr(reals)}});
  editor.erase({layers.begin(), layers.end() - 1});
}

}  // namespace

void join_convolutions(Editor& editor) {
  std::set<Operation*> joined;
  for (Operation* op : editor.ops()) {
    if (joined.count(op) || !is_packed_convolution(op)) continue;
    const std::vector<Operation*> layers = sequence_from(op);
    joined.insert(layers.begin(), layers.end());
    if (layers.size() > 1) join(layers, editor);
  }
}

}  // namespace lightop::passes
