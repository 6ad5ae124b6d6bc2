// Swaps in the layer norm, bias-GELU and softmax kernels where the teller says that they pay, and the CPU's box
// suppression.
#include "planned_call.h"
#include "report.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

struct RowSwap {
  std::vector<Operation*> ops;
  PlannedCall call;
  std::vector<Value> inputs;
};

std::optional<RowSwap> match_layer_norm(Operation* op) {
  const Value x = op->operand_source(0);
  if (number(op, "begin_norm_axis") + 1 != shape_of(x).size() || !uses_first_result_only(op)) return {};
  auto parameter = [&](int index) {
    return is_present(op->operand_source(index)) ? op->operand_source(index) : Value();
  };
  return RowSwap{{op}, {"layernorm", {{"eps", number(op, "epsilon")}}}, {x, parameter(1), parameter(2)}};
}

std::optional<RowSwap> match_bias_gelu(Operation* gelu) {
  const Value sum = gelu->operand_source(0);
  Operation* add = producer(sum);
  if (kind(add) != "add" || only_user(sum) != gelu) return {};
  for (const int side : {0, 1}) {
    const Value x = add->operand_source(side), bias = add->operand_source(1 - side);
    const Ints shape = shape_of(x);
    if (shape.empty() || shape.back() == kUnknown || shape_of(bias) != Ints{shape.back()}) continue;
    if (dtype_of(x) != dtype_of(sum) || may_be_overwritten(x) || may_be_overwritten(bias)) continue;
    return RowSwap{{add, gelu}, {"bias_gelu", {{"approximate", flag(gelu, "approximate")}}}, {x, bias}};
  }
  return {};
}

std::optional<RowSwap> match_row_op(Operation* op) {
  if (kind(op) == "layer_norm") return match_layer_norm(op);
  if (kind(op) == "gelu") return match_bias_gelu(op);
  if (!is_any(op, {"softmax", "log_softmax"}) || std::isnan(number(op, "axis"))) return {};
  return RowSwap{{op}, {kind(op), {{"dim", number(op, "axis")}}}, {op->operand_source(0)}};
}

bool is_softmax_of_rows(const Operation* op) {
  const Value x = op->operand_source(0);
  const int64_t rank = shape_of(x).size();
  return kind(op) == "softmax" && is_float32(x) && rank > 0 &&
         (number(op, "axis") == -1 || number(op, "axis") == rank - 1);
}

}  // namespace

void swap_row_ops(Editor& editor) {
  for (Operation* op : editor.ops()) {
    std::optional<RowSwap> swap = match_row_op(op);
    if (!swap || !is_tensor(swap->inputs[0])) continue;
    const Value x = swap->inputs[0];
    std::vector<TensorType> types(swap->inputs.begin(), swap->inputs.end());
    types[0].dtype = editor.dtype_at_run_time(x);
    const lightop_verdict verdict = swap->call.ask_teller(editor, types);
    report({"row", swap->call.op, shape_text(shape_of(x)), verdict.profitable ? "fused" : "left", verdict.reason});
    if (!verdict.profitable) continue;
    if (editor.on_cpu() && is_softmax_of_rows(op)) {
      editor.replace(op, "row_softmax", {x}, {});
      continue;
    }
    editor.insert_before(op);
    swap->inputs[0] = editor.cast(x, types[0].dtype);
    op->result(0).ReplaceAllUsesWith(editor.cast(swap->call.add_to(editor, swap->inputs, shape_of(x)), dtype_of(x)));
    editor.erase(swap->ops);
  }
}

void swap_box_suppression(Editor& editor) {
  for (Operation* op : editor.ops()) {
    if (kind(op) != "multiclass_nms3") continue;
    const Value boxes = op->operand_source(0), scores = op->operand_source(1);
    const Ints shape = shape_of(boxes);
    // Otherwise they are polygons, or each class has boxes of its own.
    if (!is_float32(boxes) || shape.size() != 3 || shape[2] != 4 || shape_of(scores).size() != 3) continue;
    if (!is_present(op->result(1))) continue;  // then Paddle marks an empty result in another way
    report({"row", kind(op), shape_text(shape_of(scores)), "fused", "it stops when it has kept enough boxes"});
    pir::AttributeMap attributes;
    for (const std::string& name : op->info().GetAttributesName()) attributes[name] = op->attribute(name);
    editor.insert_before(op);
    const Operation* own =
        editor.add("custom_op.lightop_suppress_boxes", {boxes, scores}, attributes,
                   {op->result(0).type(), op->result(1).type(), editor.tensor_type({shape[0]}, DataType::INT32)});
    op->ReplaceAllUsesWith(own->results());
    editor.erase({op});
  }
}

}  // namespace lightop::passes
