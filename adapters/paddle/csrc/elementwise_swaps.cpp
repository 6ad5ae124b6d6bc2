// Swaps in lightop's arithmetic, resizes and transposes. Paddle's plain CPU kernels use one thread, and index each
// element afresh.
#include "channel_affine.h"
#include "nhwc_forms.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

bool is_worth_swapping(const Operation* op) {
  return op->num_results() > 0 && dtype_of(op->result(0)) == DataType::FLOAT32 && !is_small(op->result(0));
}

// Ops that compute scale * x + shift, and then perhaps a ReLU.
struct AffineChain {
  AffineChain(Operation* first, Value x, size_t axis, const Editor& editor)
      : x(x), affine(axis, std::max<int64_t>(shape_of(x)[axis], 1)) {
    Value y = x;
    for (Operation* op = first; affine.fold(op, y, editor); y = op->result(0), op = only_user(y)) ops.push_back(op);
    ends_in_relu = !ops.empty() && kind(only_user(y)) == "relu";
    if (ends_in_relu) ops.push_back(only_user(y));
  }

  Value x;
  ChannelAffine affine;
  std::vector<Operation*> ops;
  bool ends_in_relu;
};

// The longer of those that begin at `op`, with the channels first or last.
std::optional<AffineChain> affine_chain_from(Operation* op, const Editor& editor) {
  if ((!is_batch_norm(op) && !is_any(op, {"add", "multiply", "scale"})) || !is_worth_swapping(op)) return {};
  const Value x = op->operand_source(is_binary(op) && editor.is_constant(op->operand_source(0)));
  const size_t rank = shape_of(x).size();
  if (rank < 2) return {};
  const AffineChain first(op, x, 1, editor), last(op, x, rank - 1, editor);
  const AffineChain& longer = last.ops.size() > first.ops.size() ? last : first;
  return longer.ops.empty() ? std::nullopt : std::optional(longer);
}

void swap_affine_chain(const AffineChain& chain, Editor& editor) {
  const auto &scale = chain.affine.scale, &shift = chain.affine.shift;
  auto is_uniform = [](const auto& values) { return std::equal(values.begin() + 1, values.end(), values.begin()); };
  const int64_t count = is_uniform(scale) && is_uniform(shift) ? 1 : scale.size();
  std::vector<float> both(scale.begin(), scale.begin() + count);
  both.insert(both.end(), shift.begin(), shift.begin() + count);
  Ints shape{2, count};
  shape.resize(1 + shape_of(chain.x).size() - chain.affine.axis, 1);
  editor.insert_before(chain.ops.front());  // x may be overwritten later
  Value y = chain.ops.back()->result(0);
  y.ReplaceAllUsesWith(editor
                           .add("custom_op.lightop_scale_shift", {chain.x, editor.add_parameter(both, shape)},
                                {{"relu", editor.builder().bool_attr(chain.ends_in_relu)}}, {y.type()})
                           ->result(0));
  editor.erase(chain.ops);
}

void swap_affine_chains(Editor& editor) {
  std::set<Operation*> erased;
  for (Operation* op : editor.ops()) {
    const std::optional<AffineChain> chain = erased.count(op) ? std::nullopt : affine_chain_from(op, editor);
    if (!chain) continue;
    erased.insert(chain->ops.begin(), chain->ops.end());
    swap_affine_chain(*chain, editor);
  }
}

// The slopes of a PReLU, in a shape that broadcasts against its input. Null if that is not known.
Value broadcasting_slopes(const Operation* prelu, Editor& editor) {
  const Value slopes = prelu->operand_source(1);
  const size_t rank = shape_of(prelu->operand_source(0)).size();
  if (text(prelu, "mode") == "element" || rank < 2 || shape_of(slopes).size() != 1) return {};
  if (text(prelu, "data_format") != "NCHW") return slopes;
  Ints shape = shape_of(slopes);
  shape.resize(rank - 1, 1);
  return editor.reshape(slopes, shape, editor.tensor_type(shape, DataType::FLOAT32));
}

void swap_arithmetic(Operation* op, Editor& editor) {
  std::vector<Value> operands = op->operands_source();
  if (dtype_of(operands[0]) != DataType::FLOAT32 || dtype_of(operands[1]) != DataType::FLOAT32) return;
  editor.insert_before(op);
  if (kind(op) == "prelu") operands[1] = broadcasting_slopes(op, editor);
  if (operands[1]) editor.replace(op, "arithmetic", operands, {{"operation", editor.builder().str_attr(kind(op))}});
}

void swap_transpose(Operation* op, Editor& editor) {
  const Value x = op->operand_source(0);
  const Ints order = permutation(op);
  PlannedCall call{"permute", {{"order", 0}}};
  for (size_t place = 0; place < order.size(); ++place) call.attributes["order"] += order[place] << 4 * place;
  if (!call.ask_teller(editor, {TensorType(x)}).profitable) return;
  editor.insert_before(op);
  op->result(0).ReplaceAllUsesWith(call.add_to(editor, {x}, shape_of(op->result(0))));
  editor.erase({op});
}

}  // namespace

void swap_cpu_elementwise_ops(Editor& editor) {
  swap_affine_chains(editor);
  for (Operation* op : editor.ops()) {
    if (!is_worth_swapping(op)) continue;
    if (kind(op) == "transpose") {
      swap_transpose(op, editor);
    } else if (is_resize(op) && is_image(op->result(0)) && text(op, "data_format") == "NCHW") {
      editor.replace(op, "nhwc_resize", op->operands_source(), resize_attributes(op, "NCHW", editor));
    } else if (is_any(op, {"add", "divide", "multiply", "prelu", "subtract"})) {
      swap_arithmetic(op, editor);
    }
  }
}

}  // namespace lightop::passes
