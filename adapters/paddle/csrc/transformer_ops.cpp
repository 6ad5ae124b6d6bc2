// A linear layer and attention. Each describes its operands to a kernel of the core's as views, which a program could
// make only by copying.
//
// Paddle's CPU softmax gives a row that is all minus infinity equal weights, or at some lengths NaN. A model may count
// on the first for its padded queries, so attention and softmax here always give equal weights.
#include <cfloat>

#include "core_call.h"

namespace lightop::pass_ops {
namespace {

// It is a pointwise convolution of an image with one row.
void packed_linear(Kernel* kernel) {
  Floats x(kernel->InputAt(0));
  const Floats packed(kernel->InputAt(1));
  std::optional<Floats> bias = optional_floats(kernel, 2), residual = optional_floats(kernel, 3);
  const int64_t outputs = kernel->AttrAt<int64_t>(0), inputs = packed.shape.at(3);
  require(!x.shape.empty() && x.shape.back() == inputs,
          "a matmul's first operand must have as many columns as its second has rows");
  Ints shape = x.shape;
  shape.back() = outputs;
  if (residual && residual->shape != shape) {
    shape = broadcast(shape, residual->shape);
    Ints x_shape = shape;
    x_shape.back() = inputs;
    x = Floats(paddle::experimental::expand(x.tensor, x_shape));
    residual = Floats(paddle::experimental::expand(residual->tensor, shape));
  }
  const int64_t rows = x.tensor.numel() / inputs;
  if (rows == 0) return kernel->ValidateAndAssignOutputs({Floats(shape).tensor});

  static const OpSpec& op = declared_op("conv2d_packed");
  CoreCall call(op);
  call.set_input("x", x.data, {1, 1, rows, inputs});
  call.set_input("packed", packed.data, packed.shape);
  if (bias) call.set_input("bias", bias->data, bias->shape);
  if (residual) call.set_input("residual", residual->data, {1, 1, rows, outputs});
  call.attr("channel_axis").integer = -1;
  call.attr("out_channels").integer = outputs;
  call.attr("pack_version").integer = kernel->AttrAt<int>(1);
  call.attr("act").integer = kernel->AttrAt<int>(2);
  call.attr("act_param").real = kernel->AttrAt<float>(3);
  call.attr("out_scale").real = kernel->AttrAt<float>(4);
  call.attr("out_shift").real = kernel->AttrAt<float>(5);
  kernel->ValidateAndAssignOutputs({reshaped(call.run().tensor, shape)});
}

bool is_hidden(const float* row, int64_t length) {
  return std::all_of(row, row + length, [](float value) { return value == -INFINITY; });
}

// Along the last axis.
void row_softmax(Kernel* kernel) {
  const Floats x(kernel->InputAt(0));
  static const OpSpec& op = declared_op("softmax");
  CoreCall call(op);
  call.set_input("x", x.data, x.shape);
  call.attr("dim").integer = -1;
  const Floats y = call.run();
  for (int64_t first = 0, length = x.shape.back(), end = x.tensor.numel(); first < end; first += length) {
    if (is_hidden(x.data + first, length)) std::fill_n(y.data + first, length, 1.f / length);
  }
  kernel->ValidateAndAssignOutputs({y.tensor});
}

// The lowest float swallows any score that is added to it, which leaves the keys equal.
Floats without_hidden_rows(const Floats& mask) {
  const int64_t length = mask.shape.empty() ? 1 : mask.shape.back(), end = mask.tensor.numel();
  std::optional<Floats> copy;
  for (int64_t first = 0; first < end; first += length) {
    if (!is_hidden(mask.data + first, length)) continue;
    if (!copy) std::copy_n(mask.data, end, copy.emplace(mask.shape).data);
    std::fill_n(copy->data + first, length, -FLT_MAX);
  }
  return copy.value_or(mask);
}

// q, k or v as [batch, heads, tokens, depth]. attention_pass.cpp's HeadView explains the arguments.
struct Heads {
  Heads(const paddle::Tensor& given, const int* axes, int picked_axis, int picked_index)
      : whole(given), data(whole.data) {
    Ints steps(whole.shape.size(), 1);
    for (size_t axis = steps.size(); axis-- > 1;)
      steps[axis - 1] = steps[axis] * std::max<int64_t>(whole.shape[axis], 1);
    require(whole.shape.size() == 3u + (axes[0] >= 0) + (picked_axis >= 0),
            "attention's operand has another number of axes than the model says");
    for (int i = 0; i < 4; ++i) {
      shape.push_back(axes[i] < 0 ? 1 : whole.shape.at(axes[i]));
      strides.push_back(axes[i] < 0 ? 0 : steps.at(axes[i]));
    }
    if (picked_axis < 0) return;
    require(picked_index < whole.shape.at(picked_axis), "a slice before attention is out of range");
    if (data) data += picked_index * steps[picked_axis];
  }

  // Broadcasts all axes but the depth.
  void stretch_to(const Ints& extents) {
    for (int axis = 0; axis < 3; ++axis) {
      if (shape[axis] != extents[axis]) shape[axis] = extents[axis], strides[axis] = 0;
    }
  }

  Floats whole;
  const float* data;
  Ints shape, strides;
};

void attention_on_views(Kernel* kernel) {
  const auto &axes = kernel->AttrAt<std::vector<int>>(0), &picks = kernel->AttrAt<std::vector<int>>(1);
  const bool is_token_major = kernel->AttrAt<bool>(3);
  auto operand = [&](int i) {
    return Heads(kernel->InputAt(i), &axes.at(4 * i + 3) - 3, picks.at(2 * i), picks.at(2 * i + 1));
  };
  Heads q = operand(0), k = operand(1), v = operand(2);
  std::optional<Floats> mask = optional_floats(kernel, 3);
  if (mask) mask = without_hidden_rows(*mask);
  Ints scores = broadcast({q.shape[0], q.shape[1], q.shape[2], 1}, {k.shape[0], k.shape[1], 1, k.shape[2]});
  if (mask) scores = broadcast(scores, mask->shape);
  scores = broadcast(scores, {v.shape[0], v.shape[1], 1, 1});
  require(q.shape[3] == k.shape[3] && v.shape[2] == scores[3],
          "a matmul's first operand must have as many columns as its second has rows");
  q.stretch_to(scores);
  for (Heads* each : {&k, &v}) each->stretch_to({scores[0], scores[1], scores[3]});

  static const OpSpec &token_major = declared_op("attention_bshd"), &head_major = declared_op("attention_bhsd");
  CoreCall call(is_token_major ? token_major : head_major);
  for (const auto& [name, heads] : {std::pair("q", &q), std::pair("k", &k), std::pair("v", &v)}) {
    if (is_token_major) std::swap(heads->shape[1], heads->shape[2]), std::swap(heads->strides[1], heads->strides[2]);
    call.set_input(name, heads->data, heads->shape, heads->strides.data());
  }
  if (mask) call.set_input("bias", mask->data, mask->shape);
  call.attr("has_scale").integer = true;
  call.attr("scale").real = kernel->AttrAt<float>(2);
  const Floats y = call.run();
  kernel->ValidateAndAssignOutputs(
      {axes[0] >= 0 ? y.tensor : reshaped(y.tensor, {y.shape.begin() + 1, y.shape.end()})});
}

const bool registered_transformer_ops = [] {
  register_op(
      "packed_linear", {"x", "packed", paddle::Optional("bias"), paddle::Optional("residual")},
      {"outputs: int64_t", "pack_version: int", "act: int", "act_param: float", "out_scale: float", "out_shift: float"},
      packed_linear);
  register_op("row_softmax", {"x"}, {}, row_softmax);
  register_op("attention_on_views", {"q", "k", "v", paddle::Optional("mask")},
              {"axes: std::vector<int>", "picks: std::vector<int>", "scale: float", "token_major: bool"},
              attention_on_views);
  return true;
}();

}  // namespace
}  // namespace lightop::pass_ops
