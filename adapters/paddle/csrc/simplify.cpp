// Takes out what would stand between ops that can be fused, or would cost a pass over a tensor for nothing.
#include "rewrites.h"
#include "transposes.h"

namespace lightop::passes {
namespace {

// Paddle's CPU passes keep these. Exporters put a scale of 1 before each result of a .pdmodel.
bool only_copies(const Operation* op) {
  if (kind(op) == "scale") return constant_scalar(op->operand_source(1)) == 1.0 && number(op, "bias") == 0;
  return kind(op) == "dropout" && flag(op, "is_test") && uses_first_result_only(op) &&
         (text(op, "mode") == "upscale_in_train" || constant_scalar(op->operands_source().back()) == 0.0);
}

// Whether it is known to be the smaller, and to be broadcast along at least two axes.
bool is_gate_of(Value gate, Value x) {
  auto single_axes = [](const Ints& shape) { return std::count(shape.begin(), shape.end(), 1); };
  return is_image(gate) && is_image(x) && single_axes(shape_of(gate)) >= single_axes(shape_of(x)) + 2;
}

// x + x * gate, as in a squeeze-and-excite with a shortcut, is x * (gate + 1).
void factor_gated_sum(Operation* add, Editor& editor) {
  for (const int side : {0, 1}) {
    const Value x = add->operand_source(side), gated = add->operand_source(1 - side);
    Operation* product = producer(gated);
    if (kind(product) != "multiply" || only_user(gated) != add || may_be_overwritten(x)) continue;
    const int gate_side = product->operand_source(0) == x;
    const Value gate = product->operand_source(gate_side);
    if (product->operand_source(1 - gate_side) != x || !is_gate_of(gate, x) || !is_float32(gate) || !is_float32(x))
      continue;
    if (editor.is_constant(gate)) continue;  // it folds as it is
    editor.insert_before(product);
    const Value one = editor.add_parameter(std::vector<float>{1}, {1});
    product->operand(gate_side).set_source(editor.add("pd_op.add", {gate, one}, {}, {gate.type()})->result(0));
    add->result(0).ReplaceAllUsesWith(gated);
    return editor.erase({add});
  }
}

}  // namespace

void simplify(Editor& editor) {
  for (Operation* op : editor.ops()) {
    if (kind(op) == "add") {
      factor_gated_sum(op, editor);
    } else if (only_copies(op) && is_float32(op->result(0)) && can_replace(op->result(0), op->operand_source(0))) {
      op->result(0).ReplaceAllUsesWith(op->operand_source(0));
      editor.erase({op});
    }
  }
}

}  // namespace lightop::passes
