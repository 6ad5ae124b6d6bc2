// Finds what can join a convolution or a linear layer: per-channel scales and shifts, then a residual, then an
// activation, and on the CPU one more scale and shift.
#pragma once

#include <functional>

#include "channel_affine.h"

namespace lightop::passes {

struct Activation {
  int code = LIGHTOP_ACT_IDENTITY;
  double parameter = 0;
};

// The activation that `op` applies to `input`, if it is exactly one of the core's.
inline std::optional<Activation> activation_of(const Operation* op, Value input) {
  if (!op || op->operand_source(0) != input) return {};
  static const std::map<std::string, Activation> without_options{
      {"abs", {LIGHTOP_ACT_ABS}},     {"hardswish", {LIGHTOP_ACT_HARDSWISH}}, {"relu", {LIGHTOP_ACT_RELU}},
      {"relu6", {LIGHTOP_ACT_RELU6}}, {"sigmoid", {LIGHTOP_ACT_SIGMOID}},     {"silu", {LIGHTOP_ACT_SILU}},
      {"swish", {LIGHTOP_ACT_SILU}},  {"square", {LIGHTOP_ACT_POWER, 2}},     {"tanh", {LIGHTOP_ACT_TANH}}};
  constexpr double kSoftplusIsLinearFrom = 20;  // to within float32 rounding
  const std::string name = kind(op);
  auto with = [](int code, double parameter) {
    return std::isfinite(static_cast<float>(parameter)) ? std::optional(Activation{code, parameter}) : std::nullopt;
  };
  auto operand = [&](int index) { return constant_scalar(op->operand_source(index)).value_or(NAN); };
  auto clip = [&](double low, double high) {
    return with(LIGHTOP_ACT_CLIPPED_RELU, low == 0 && high >= 0 ? high : NAN);
  };

  if (without_options.count(name)) return without_options.at(name);
  if (name == "gelu") return Activation{flag(op, "approximate") ? LIGHTOP_ACT_GELU_TANH : LIGHTOP_ACT_GELU};
  if (name == "leaky_relu") return with(LIGHTOP_ACT_LEAKY_RELU, number(op, "negative_slope"));
  if (name == "hardsigmoid" && number(op, "offset") == 0.5) return with(LIGHTOP_ACT_HARDSIGMOID, number(op, "slope"));
  if (name == "clip") return clip(operand(1), operand(2));
  if (name == "hardtanh") return clip(number(op, "t_min"), number(op, "t_max"));
  if (name == "pow") return with(LIGHTOP_ACT_POWER, number(op, "y"));
  if (name == "elementwise_pow" && Editor::element_count(shape_of(op->operand_source(1))) == 1 &&
      shape_of(op->result(0)) == shape_of(input)) {
    return with(LIGHTOP_ACT_POWER, operand(1));
  }
  if (name == "softplus" && number(op, "beta") == 1 && number(op, "threshold") >= kSoftplusIsLinearFrom) {
    return Activation{LIGHTOP_ACT_SOFTRELU};
  }
  return {};
}

// The chain computes act(scale * product + shift + residual) * out_scale + out_shift.
class ProductChain {
 public:
  using Taken = std::set<Operation*>;  // ops that belong to other chains

  // is_residual(a, b) says whether b may be added to a in the kernel.
  ProductChain(Operation* product, ChannelAffine start, const Editor& editor, const Taken& taken,
               const std::function<bool(Value, Value)>& is_residual)
      : ops{product}, affine(std::move(start)) {
    auto next = [&] { return taken.count(only_user(result())) ? nullptr : only_user(result()); };
    while (affine.fold(next(), result(), editor)) ops.push_back(next());
    if (Operation* add = next(); kind(add) == "add") {
      const pir::OpOperand other = add->operand(add->operand_source(0) == result());
      if (!is_residual(result(), other.source()) || may_be_overwritten(other.source())) return;
      if (dtype_of(other.source()) != dtype_of(result())) return;
      residual = other;
      ops.push_back(add);
    }
    if (const std::optional<Activation> found = activation_of(next(), result())) {
      activation = *found;
      ops.push_back(next());
    } else {
      take_spelled_out_silu();
    }
    for (ChannelAffine last(affine.axis, 1); editor.on_cpu() && last.fold(next(), result(), editor);) {
      if (!std::isfinite(static_cast<float>(last.shift[0]))) break;
      out_scale = last.scale[0], out_shift = last.shift[0];
      ops.push_back(next());
    }
  }

  Value result() const { return ops.back()->result(0); }

  // For each of some filters, over which the channels repeat. Empty if it is zero.
  std::vector<float> bias(int64_t filters) const {
    const std::vector<double>& shift = affine.shift;
    if (std::all_of(shift.begin(), shift.end(), [](double shift) { return shift == 0; })) return {};
    std::vector<float> values(filters);
    for (int64_t filter = 0; filter < filters; ++filter) values[filter] = shift[filter % shift.size()];
    return values;
  }

  std::string pattern() const {
    std::string names;
    for (const Operation* op : ops)
      names += (op == ops[0] ? "" : " + ") + (is_batch_norm(op) ? "batch_norm" : kind(op));
    return names;
  }

  std::vector<Operation*> ops;
  ChannelAffine affine;
  // An operand and not a value, because fusing another chain may replace that.
  std::optional<pir::OpOperand> residual;
  Activation activation;
  double out_scale = 1, out_shift = 0;

 private:
  // x * sigmoid(x)
  void take_spelled_out_silu() {
    const std::vector<Operation*> both = users(result());
    for (size_t i = 0; both.size() == 2 && i < 2; ++i) {
      Operation *sigmoid = both[i], *product = both[1 - i];
      if (kind(sigmoid) != "sigmoid" || kind(product) != "multiply" || only_user(sigmoid->result(0)) != product)
        continue;
      if (sigmoid->GetParent() != ops[0]->GetParent()) continue;
      activation = {LIGHTOP_ACT_SILU};
      ops.insert(ops.end(), {sigmoid, product});
      return;
    }
  }
};

}  // namespace lightop::passes
