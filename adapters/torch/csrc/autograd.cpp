// One autograd node for all operators, wired by each one's GradientSpec.
//
// It is a plain Node, as PyTorch's own operators have. torch::autograd::Function would add several
// microseconds to each call, which is the margin between a fused norm and a built-in one.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <bitset>

#include "adapter.h"

namespace lightop {
namespace {

using torch::autograd::variable_list;

void run_below_autograd(Operator target, c10::DispatchKeySet keys, c10::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  target.handle().redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// A kernel would copy a gradient of the other layout into its workspace, and hold both while it writes its results.
// Copied beforehand, the original is freed first.
at::Tensor in_layout(at::Tensor grad, bool channels_last) {
  if (!grad.defined() || at::isTensorSubclassLike(grad) || grad.is_contiguous() != channels_last ||
      grad.stride(channels_last ? 1 : -1) == 1 || !grad.is_non_overlapping_and_dense()) {
    return grad;
  }
  static const c10::OperatorHandle permute = c10::Dispatcher::singleton().findSchemaOrThrow("lightop::permute", "");
  int64_t same_order = 0;
  for (int64_t axis = 0; axis < grad.dim(); ++axis) same_order |= axis << 4 * axis;
  c10::Stack stack{channels_last ? grad.movedim(1, -1) : grad, same_order};
  permute.callBoxed(&stack);
  return channels_last ? stack[0].toTensor().movedim(-1, 1) : stack[0].toTensor();
}

// Has an edge for each of the op's inputs, present or not.
struct GradientNode final : torch::autograd::Node {
  explicit GradientNode(const OpSpec& op) : op(op) {}

  std::string name() const override { return op.qualified_name() + "_backward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& tensor : saved) tensor.reset_data();
  }

  variable_list apply(variable_list&& grad_outputs) override {
    TORCH_CHECK(op.gradient.op != kNone, no_gradient_message(op));
    variable_list grads(op.inputs.size());
    if (std::none_of(grad_outputs.begin(), grad_outputs.end(), std::mem_fn(&at::Tensor::defined))) return grads;

    const std::lock_guard lock(mutex_);
    const Operator gradient{static_cast<size_t>(op.gradient.op), !input_shard.isNone()};
    c10::Stack stack(gradient.argument_count());
    auto next_saved = saved.begin();
    for (size_t i = 0; i < op.gradient.sources.size(); ++i) {
      const Source& source = op.gradient.sources[i];
      if (source.kind != Source::kOutputGrad) {
        stack[gradient.input_place(i)] = or_none(next_saved++->unpack(getptr()));
      } else {
        const int place = grad_places[source.index];
        at::Tensor grad = place == kNone ? at::Tensor() : std::move(grad_outputs[place]);
        if (op.outputs[source.index].channels_last != kNone) grad = in_layout(std::move(grad), channels_last);
        stack[gradient.input_place(i)] = or_none(std::move(grad));
      }
    }
    for (size_t i = 0; i < attrs.size(); ++i) stack[gradient.attr_place(op.gradient.attrs[i].in_gradient)] = attrs[i];
    for (const auto [input, dtype_attr] : op.gradient.targets) {
      if (!task_should_compute_output(input)) continue;
      if (input == op.gradient.addend) {
        grads[input] = stack[0].toTensor();
      } else {
        stack[gradient.attr_place(dtype_attr)] = input_dtypes[input];
      }
    }
    // The first output is the first input's gradient, and nothing reads the second argument.
    if (gradient.on_shard) stack[gradient.output_shard_place()] = stack[gradient.input_shard_place()] = input_shard;
    gradient.handle().callBoxed(&stack);

    for (size_t i = 0; i < stack.size(); ++i) {
      if (is_given(stack[i])) grads[op.gradient.targets[i].input] = std::move(stack[i]).toTensor();
    }
    return grads;
  }

  const OpSpec& op;
  std::vector<torch::autograd::SavedVariable> saved;
  c10::SmallVector<c10::IValue, 4> attrs;
  c10::IValue input_shard;
  bool channels_last = false;
  c10::ScalarType input_dtypes[kMaxArguments];
  int grad_places[kMaxArguments];  // of each output's gradient among those that apply() gets, or kNone
};

// Nodes are held by std::shared_ptr in older releases and by c10::intrusive_ptr in newer ones.
template <class Node = GradientNode>
auto make_node(const OpSpec& op) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(op);
  } else {
    return std::shared_ptr<Node>(new Node(op), [](Node* node) { deleteNode(node); });
  }
}

at::Tensor tensor_or_undefined(const c10::IValue& value) { return is_given(value) ? value.toTensor() : at::Tensor(); }

// Turns on the outputs that only backward reads. Returns those that the caller did not ask for.
std::bitset<kMaxArguments> request_saved_outputs(Operator target, c10::IValue* arguments) {
  const OpSpec& op = target.spec();
  auto attr = [&](int index) -> c10::IValue& { return arguments[target.attr_place(index)]; };
  if (op.for_backward == kNone || attr(op.for_backward).toBool()) return {};
  attr(op.for_backward) = true;
  std::bitset<kMaxArguments> unasked;
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const OutputSpec& output = op.outputs[i];
    unasked[i] = output.conditional && (output.gradient_switch == kNone || !attr(output.gradient_switch).toBool());
  }
  return unasked;
}

void run_and_record(Operator target, c10::DispatchKeySet keys, c10::Stack* stack) {
  const OpSpec& op = target.spec();
  const size_t first = stack->size() - target.argument_count();
  TORCH_CHECK(op.gradient.op != kNone || !op.updates_inputs(), untracked_write(op).what());
  c10::IValue* arguments = target.arguments(*stack);
  const auto unasked = request_saved_outputs(target, arguments);

  auto node = make_node(op);
  c10::SmallVector<at::Tensor, kMaxArguments> inputs;
  torch::autograd::edge_list edges(op.inputs.size());
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const at::Tensor& input = inputs.emplace_back(tensor_or_undefined(arguments[target.input_place(i)]));
    if (!input.defined() || !input.requires_grad()) continue;
    edges[i] = torch::autograd::impl::gradient_edge(input);
    node->input_dtypes[i] = input.scalar_type();
  }
  node->set_next_edges(std::move(edges));
  for (const SharedAttr attr : op.gradient.attrs) node->attrs.push_back(arguments[target.attr_place(attr.in_forward)]);
  if (const int layout = op.outputs[0].channels_last; layout != kNone)
    node->channels_last = arguments[target.attr_place(layout)].toBool();
  if (target.on_shard) node->input_shard = arguments[target.input_shard_place()];

  run_below_autograd(target, keys, stack);

  c10::IValue* outputs = &(*stack)[first];
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    // An op without a gradient is recorded too, so that differentiating it raises instead of giving zero.
    const bool tracked = is_given(outputs[i]) && (op.outputs[i].differentiable || op.gradient.op == kNone) &&
                         torch::autograd::isDifferentiableType(outputs[i].toTensor().scalar_type());
    node->grad_places[i] = tracked ? static_cast<int>(node->num_inputs()) : kNone;
    if (tracked) torch::autograd::set_history(outputs[i].toTensor(), node);
  }
  node->saved.reserve(op.gradient.sources.size());
  for (const Source& source : op.gradient.sources) {
    if (source.kind == Source::kInput) node->saved.emplace_back(inputs[source.index], /*is_output=*/false);
    if (source.kind != Source::kOutput) continue;
    const bool is_output = node->grad_places[source.index] != kNone;
    node->saved.emplace_back(tensor_or_undefined(outputs[source.index]), is_output);
  }
  // What the caller sees must not depend on whether autograd was recording.
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (unasked[i]) outputs[i] = c10::IValue();
  }
}

}  // namespace

void run_with_autograd(Operator target, c10::DispatchKeySet keys, c10::Stack* stack) {
  const OpSpec& op = target.spec();
  bool requires_grad = false;
  const c10::IValue* arguments = target.arguments(*stack);
  for (const InputSpec& spec : op.inputs) {
    const c10::IValue& input = arguments[target.place(spec.argument)];
    if (!is_given(input)) continue;
    requires_grad |= input.toTensor().requires_grad();
    TORCH_CHECK_NOT_IMPLEMENTED(!input.toTensor()._fw_grad(0).defined(), op.qualified_name(),
                                " does not support forward-mode differentiation");
  }
  (requires_grad && at::GradMode::is_enabled() ? run_and_record : run_below_autograd)(target, keys, stack);
}

}  // namespace lightop
