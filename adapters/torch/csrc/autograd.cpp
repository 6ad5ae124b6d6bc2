// The kernel for autograd's dispatch key: records a call for backward, or sends it to the op's formula.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "formulas.h"
#include "gradient_node.h"

namespace lightop {
namespace {

void run_below_autograd(Operator target, c10::DispatchKeySet keys, c10::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  target.handle().redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Nodes are held by std::shared_ptr in older releases and by c10::intrusive_ptr in newer ones.
template <class Node = GradientNode>
auto make_node(Operator target) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(target);
  } else {
    return std::shared_ptr<Node>(new Node(target), [](Node* node) { deleteNode(node); });
  }
}

// Turns on the outputs that only backward reads. Returns those that the caller did not ask for.
ArgumentSet request_saved_outputs(Operator target, c10::IValue* arguments) {
  const OpSpec& op = target.spec();
  auto attr = [&](int index) -> c10::IValue& { return arguments[target.attr_place(index)]; };
  if (op.for_backward == kNone || attr(op.for_backward).toBool()) return {};
  attr(op.for_backward) = true;
  ArgumentSet unasked;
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

  auto node = make_node(target);
  RecordedCall& call = node->call;
  Tensors inputs;
  torch::autograd::edge_list edges(op.inputs.size());
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const at::Tensor& input = inputs.emplace_back(tensor_or_undefined(arguments[target.input_place(i)]));
    if (!input.defined() || !input.requires_grad()) continue;
    edges[i] = torch::autograd::impl::gradient_edge(input);
    call.input_dtypes[i] = input.scalar_type();
  }
  node->set_next_edges(std::move(edges));
  for (size_t i = 0; i < op.attrs.size(); ++i) call.attrs.push_back(arguments[target.attr_place(i)]);
  if (target.on_shard) {
    call.output_shard = arguments[target.output_shard_place()];
    call.input_shard = arguments[target.input_shard_place()];
  }

  run_below_autograd(target, keys, stack);

  c10::IValue* outputs = &(*stack)[first];
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    // An op without a gradient is recorded too, so that differentiating it raises instead of giving zero.
    const bool tracked = is_given(outputs[i]) && (op.outputs[i].differentiable || op.gradient.op == kNone) &&
                         torch::autograd::isDifferentiableType(outputs[i].toTensor().scalar_type());
    call.grad_places[i] = tracked ? static_cast<int>(node->num_inputs()) : kNone;
    if (tracked) torch::autograd::set_history(outputs[i].toTensor(), node);
  }
  node->save(inputs, outputs);
  // What the caller sees must not depend on whether autograd was recording.
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (unasked[i]) outputs[i] = c10::IValue();
  }
}

}  // namespace

void run_with_autograd(Operator target, c10::DispatchKeySet keys, c10::Stack* stack) {
  const OpSpec& op = target.spec();
  bool requires_grad = false, has_tangent = false;
  const c10::IValue* arguments = target.arguments(*stack);
  for (const InputSpec& spec : op.inputs) {
    const c10::IValue& input = arguments[target.place(spec.argument)];
    if (!is_given(input)) continue;
    requires_grad |= input.toTensor().requires_grad();
    has_tangent |= input.toTensor()._fw_grad(0).defined();
  }
  // The ONNX exporter's tensors are among those that dispatch to Python.
  if ((has_tangent || keys.has(c10::DispatchKey::Python)) && outputs_by_formula(target, has_tangent, *stack)) return;
  TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent, op.qualified_name(), " does not support forward-mode differentiation");
  (requires_grad && at::GradMode::is_enabled() ? run_and_record : run_below_autograd)(target, keys, stack);
}

}  // namespace lightop
