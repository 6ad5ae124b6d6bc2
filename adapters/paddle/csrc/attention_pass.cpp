// Replaces softmax(scale * q k^T + mask) v on the CPU with one op.
//
// That op reads q, k and v where the projections left them, and writes the heads side by side. So the transposes,
// slices and scales around it go too.
#include "report.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

// A product of a tensor with a number.
struct Scaled {
  Value tensor;
  double factor;
};

std::optional<Scaled> as_scaled(const Operation* op, const Editor& editor) {
  auto scalar = [&](int index) {
    const Value operand = op->operand_source(index);
    const bool fits = shape_of(operand).size() <= shape_of(op->operand_source(1 - index)).size();
    return fits && editor.is_constant(operand) && Editor::element_count(shape_of(operand)) == 1
               ? editor.read(operand)[0]
               : NAN;
  };
  Scaled scaled{{}, NAN};
  if (kind(op) == "scale" && number(op, "bias") == 0) {
    scaled = {op->operand_source(0), constant_scalar(op->operand_source(1)).value_or(NAN)};
  } else if (kind(op) == "multiply") {
    const int side = std::isnan(scalar(1));
    scaled = {op->operand_source(side), scalar(1 - side)};
  } else if (kind(op) == "divide") {
    scaled = {op->operand_source(0), 1.0 / scalar(1)};
  }
  return std::isnormal(scaled.factor) && is_float32(scaled.tensor) ? std::optional(scaled) : std::nullopt;
}

// One position along an axis, which the result lacks.
struct Pick {
  Value tensor;
  int64_t axis, index;
};

std::optional<Pick> as_pick(Value value) {
  const Operation* op = producer(value);
  Pick pick{{}, 0, -1};
  if (kind(op) == "slice") {
    const auto starts = constant_ints(op->operand_source(1)), ends = constant_ints(op->operand_source(2));
    const Ints axes = numbers(op, "axes");
    if (axes.size() != 1 || numbers(op, "decrease_axis") != axes || !starts || starts->size() != 1) return {};
    if (ends == Ints{starts->front() + 1}) pick = {op->operand_source(0), axes[0], starts->front()};
  } else if (is_any(op, {"builtin.split", "builtin.slice"}) && kind(producer(op->operand_source(0))) == "unbind") {
    const Operation* unbind = producer(op->operand_source(0));
    const std::vector<Value> pieces = op->results();
    const int64_t place = std::find(pieces.begin(), pieces.end(), value) - pieces.begin();
    pick = {unbind->operand_source(0), static_cast<int64_t>(number(unbind, "axis")),
            kind(op) == "builtin.slice" ? static_cast<int64_t>(number(op, "index")) : place};
  }
  const int64_t rank = shape_of(pick.tensor).size();
  if (pick.index < 0 || rank != static_cast<int64_t>(shape_of(value).size()) + 1) return {};
  pick.axis += pick.axis < 0 ? rank : 0;
  return pick;
}

// q, k or v, as a view of the earliest tensor that has its elements.
struct HeadView {
  // Without `takes_scales`, it stops at one.
  HeadView(Value operand, bool is_transposed, bool takes_scales, const Editor& editor) : tensor(operand) {
    axes = shape_of(operand).size() == 4 ? Ints{0, 1, 2, 3} : Ints{kNoAxis, 0, 1, 2};
    if (is_transposed) std::swap(axes[2], axes[3]);
    auto renumber = [&](auto number_before) {
      for (int64_t* axis : {&axes[0], &axes[1], &axes[2], &axes[3], &picked_axis}) {
        if (*axis != kNoAxis) *axis = number_before(*axis);
      }
    };
    while (const Operation* op = producer(tensor)) {
      const std::optional<Scaled> scaled = takes_scales ? as_scaled(op, editor) : std::nullopt;
      const std::optional<Pick> pick = picked_axis == kNoAxis ? as_pick(tensor) : std::nullopt;
      const Value before = scaled                    ? scaled->tensor
                           : pick                    ? pick->tensor
                           : kind(op) == "transpose" ? op->operand_source(0)
                                                     : Value();
      if (!before || may_be_overwritten(before)) break;
      if (scaled) {
        factor *= scaled->factor;
      } else if (pick) {
        renumber([&](int64_t axis) { return axis + (axis >= pick->axis); });
        picked_axis = pick->axis, picked_index = pick->index;
      } else {
        renumber([&](int64_t axis) { return permutation(op).at(axis); });
      }
      tensor = before;
    }
  }

  static constexpr int64_t kNoAxis = -1;

  Value tensor;
  Ints axes;  // those of the tensor that are the batch, the heads, the tokens and the depth
  int64_t picked_axis = kNoAxis, picked_index = 0;
  double factor = 1;
};

// The ops from q k^T on, each of which is the only reader of the one before.
struct AttentionChain {
  std::vector<Operation*> ops;
  Operation* weighing = nullptr;  // the product with v
  Value mask;
  double scale = 1;
  bool is_token_major = false;
};

std::optional<AttentionChain> attention_from(Operation* scoring, const Editor& editor) {
  if (!is_matmul(scoring)) return {};
  const size_t rank = shape_of(scoring->result(0)).size();
  auto can_read = [](Value value) { return is_float32(value) && !may_be_overwritten(value); };
  auto is_operand = [&](Value value) { return can_read(value) && shape_of(value).size() == rank; };
  if ((rank != 3 && rank != 4) || !is_operand(scoring->operand_source(0)) || !is_operand(scoring->operand_source(1)))
    return {};

  AttentionChain chain{{scoring}};
  chain.scale = factor_of_matmul(scoring);
  auto last = [&] { return chain.ops.back()->result(0); };
  auto next = [&] { return only_user(last()); };
  for (std::optional<Scaled> scaled; (scaled = as_scaled(next(), editor)) && scaled->tensor == last();) {
    chain.scale *= scaled->factor;
    chain.ops.push_back(next());
  }
  if (kind(next()) == "add") {
    chain.mask = next()->operand_source(next()->operand_source(0) == last());
    if (!can_read(chain.mask) || shape_of(chain.mask).size() > rank) return {};
    chain.ops.push_back(next());
  }
  if (kind(next()) != "softmax" || (number(next(), "axis") != -1 && number(next(), "axis") != rank - 1)) return {};
  chain.ops.push_back(next());
  Operation* weighing = chain.weighing = next();
  if (!is_matmul(weighing) || weighing->operand_source(0) != last() || flag(weighing, "transpose_x")) return {};
  if (factor_of_matmul(weighing) != 1 || !is_operand(weighing->operand_source(1))) return {};
  chain.ops.push_back(weighing);
  chain.is_token_major = permutation(next()) == Ints{0, 2, 1, 3};
  if (chain.is_token_major) chain.ops.push_back(next());
  return chain;
}

// Returns whether it did.
bool fuse_attention_chain(const AttentionChain& chain, Editor& editor) {
  const Operation* scoring = chain.ops.front();
  const HeadView views[] = {{scoring->operand_source(0), flag(scoring, "transpose_x"), true, editor},
                            {scoring->operand_source(1), !flag(scoring, "transpose_y"), true, editor},
                            {chain.weighing->operand_source(1), flag(chain.weighing, "transpose_y"), false, editor}};
  const float scale = chain.scale * views[0].factor * views[1].factor;
  if (!std::isnormal(scale)) return false;
  std::vector<Value> inputs;
  Ints axes, picks;
  for (const HeadView& view : views) {
    inputs.push_back(view.tensor);
    axes.insert(axes.end(), view.axes.begin(), view.axes.end());
    picks.insert(picks.end(), {view.picked_axis, view.picked_index});
  }
  inputs.push_back(chain.mask);
  report(
      {"row", "attention", shape_text(shape_of(scoring->operand_source(0))), "fused", "its scores stay in the cache"});
  editor.replace(chain.ops.back(), "attention_on_views", inputs,
                 {{"axes", editor.int32_array(axes)},
                  {"picks", editor.int32_array(picks)},
                  {"scale", editor.builder().float_attr(scale)},
                  {"token_major", editor.builder().bool_attr(chain.is_token_major)}});
  editor.erase({chain.ops.begin(), chain.ops.end() - 1});
  return true;
}

}  // namespace

void fuse_attention(Editor& editor) {
  std::set<Operation*> erased;
  for (Operation* op : editor.ops()) {
    const std::optional<AttentionChain> chain = erased.count(op) ? std::nullopt : attention_from(op, editor);
    if (chain && fuse_attention_chain(*chain, editor)) erased.insert(chain->ops.begin(), chain->ops.end());
  }
}

}  // namespace lightop::passes
