// Finds what can join a convolution: per-channel scales and shifts, then a residual, then an activation.
#pragma once

#include "editor.h"
#include "extents.h"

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

// The chain computes act(scale * conv(x) + shift + residual).
class ConvChain {
 public:
  // Ops in `taken` belong to other chains.
  ConvChain(Operation* conv, const Editor& editor, Extents& extents, const std::set<Operation*>& taken)
      : ops{conv},
        is_nhwc(text(conv, "data_format") == "NHWC"),
        scale(shape_of(conv->operand_source(1))[is_transposed_convolution(conv) ? 1 : 0], 1),
        shift(scale.size(), 0) {
    auto next = [&] { return taken.count(only_user(result())) ? nullptr : only_user(result()); };
    while (fold(next(), editor)) ops.push_back(next());
    if (Operation* add = next(); kind(add) == "add" && is_convolution(conv)) {
      const pir::OpOperand other = add->operand(add->operand_source(0) == result());
      if (!extents.have_one_shape(result(), other.source()) || may_be_overwritten(other.source())) return;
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
  }

  Operation* conv() const { return ops.front(); }
  Value result() const { return ops.back()->result(0); }

  std::vector<Operation*> ops;
  bool is_nhwc;
  std::vector<double> scale, shift;
  // An operand and not a value, because fusing another chain may replace that.
  std::optional<pir::OpOperand> residual;
  Activation activation;

 private:
  using Channels = std::vector<double>;

  bool fold(const Operation* op, const Editor& editor) {
    if (!op || op->num_results() == 0 || dtype_of(op->result(0)) != dtype_of(result())) return false;
    const size_t count = scale.size();
    if (is_batch_norm(op)) return fold_batch_norm(op, editor);
    if (kind(op) == "scale" && op->operand_source(0) == result()) {
      const double factor = constant_scalar(op->operand_source(1)).value_or(NAN), bias = number(op, "bias");
      return apply(Channels(count, factor), Channels(count, flag(op, "bias_after_scale") ? bias : bias * factor));
    }
    if (!is_any(op, {"add", "multiply"})) return false;
    const Value other = op->operand_source(op->operand_source(0) == result());
    // Broadcasting lines shapes up at the last axis, so beside NCHW a plain [C] runs along the width.
    Ints per_channel(4, 1);
    const Ints shape = with_rank(shape_of(other), 4);
    if (shape != per_channel) per_channel[is_nhwc ? 3 : 1] = count;
    if (shape != per_channel || !editor.is_constant(other)) return false;
    const std::vector<float> stored = editor.read(other);
    const Channels values =
        stored.size() == count ? Channels(stored.begin(), stored.end()) : Channels(count, stored[0]);
    return kind(op) == "add" ? apply(Channels(count, 1), values) : apply(values, Channels(count, 0));
  }

  bool fold_batch_norm(const Operation* op, const Editor& editor) {
    if (op->operand_source(0) != result() || !uses_running_statistics(op) || !uses_first_result_only(op)) return false;
    if (text(op, "data_format") != (is_nhwc ? "NHWC" : "NCHW")) return false;
    const size_t count = scale.size();
    enum { kMean, kVariance, kWeight, kBias };
    std::vector<float> stored[] = {{}, {}, std::vector<float>(count, 1), std::vector<float>(count, 0)};
    for (const int index : {kMean, kVariance, kWeight, kBias}) {
      const Value operand = op->operand_source(1 + index);
      if (is_present(operand))
        stored[index] = editor.is_constant(operand) ? editor.read(operand) : std::vector<float>{};
      if (stored[index].size() != count) return false;
    }
    Channels factors(count), addends(count);
    for (size_t c = 0; c < count; ++c) {
      factors[c] = stored[kWeight][c] / std::sqrt(stored[kVariance][c] + number(op, "epsilon"));
      addends[c] = stored[kBias][c] - stored[kMean][c] * factors[c];
    }
    return apply(factors, addends);
  }

  bool apply(const Channels& factors, const Channels& addends) {
    // An infinite factor in the weights would turn the padding's zeros into NaNs.
    for (size_t c = 0; c < scale.size(); ++c) {
      if (!std::isfinite(static_cast<float>(factors[c] * scale[c])) || std::isnan(addends[c])) return false;
    }
    for (size_t c = 0; c < scale.size(); ++c) {
      scale[c] *= factors[c];
      shift[c] = shift[c] * factors[c] + addends[c];
    }
    return true;
  }

  // x * sigmoid(x)
  void take_spelled_out_silu() {
    const std::vector<Operation*> both = users(result());
    for (size_t i = 0; both.size() == 2 && i < 2; ++i) {
      Operation *sigmoid = both[i], *product = both[1 - i];
      if (kind(sigmoid) != "sigmoid" || kind(product) != "multiply" || only_user(sigmoid->result(0)) != product)
        continue;
      if (sigmoid->GetParent() != conv()->GetParent()) continue;
      activation = {LIGHTOP_ACT_SILU};
      ops.insert(ops.end(), {sigmoid, product});
      return;
    }
  }
};

}  // namespace lightop::passes
