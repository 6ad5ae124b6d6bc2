// One autograd function for all operators, wired by each one's GradientSpec.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include "adapter.h"

namespace lightop {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kNotes = "notes";

void run_below_autograd(size_t op_index, c10::DispatchKeySet keys, c10::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  operator_handle(op_index).redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// An op without a gradient is recorded whole, so that differentiating it raises instead of giving zero.
bool is_tracked(const OpSpec& op, const OutputSpec& output) { return output.differentiable || op.gradient.op == kNone; }

struct Recording {
  size_t op_index;
  c10::DispatchKeySet keys;
  c10::Stack* stack;
};

struct Function : torch::autograd::Function<Function> {
  static constexpr bool is_traceable = true;

  // `inputs` are the op's present inputs. Leaves all outputs on the stack, and returns the tracked ones.
  static variable_list forward(AutogradContext* context, const Recording& call, at::TensorList /*inputs*/) {
    const OpSpec& op = op_specs()[call.op_index];
    c10::Stack& stack = *call.stack;
    const size_t first = stack.size() - argument_count(op);
    const c10::SmallVector<c10::IValue, 2 * kMaxArguments> arguments(stack.begin() + first, stack.end());
    run_below_autograd(call.op_index, call.keys, &stack);

    variable_list saved, tracked;
    for (const Source& source : op.gradient.sources) {
      if (source.kind == Source::kOutputGrad) continue;
      const c10::IValue& value = source.kind == Source::kInput ? arguments[source.index] : stack[first + source.index];
      saved.push_back(is_given(value) ? value.toTensor() : at::Tensor());
    }
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);

    // The notes: the op, each input's dtype or None, each output's place among the tracked, the attributes.
    c10::impl::GenericList notes(c10::AnyType::get());
    notes.reserve(1 + op.inputs.size() + op.outputs.size() + op.gradient.attrs.size());
    notes.push_back(static_cast<int64_t>(call.op_index));
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      notes.push_back(is_given(arguments[i]) ? c10::IValue(arguments[i].toTensor().scalar_type()) : c10::IValue());
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      const bool is_output = is_tracked(op, op.outputs[i]) && is_given(stack[first + i]);
      notes.push_back(is_output ? static_cast<int64_t>(tracked.size()) : kNone);
      if (is_output) tracked.push_back(stack[first + i].toTensor());
    }
    for (const int attr : op.gradient.attrs) notes.push_back(arguments[op.inputs.size() + attr]);
    context->saved_data.emplace(kNotes, std::move(notes));
    return tracked;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const c10::ArrayRef<c10::IValue> notes = context->saved_data.at(kNotes).toListRef();
    const OpSpec& op = op_specs()[notes[0].toInt()];
    TORCH_CHECK(op.gradient.op != kNone, no_gradient_message(op));
    const auto input_dtypes = notes.slice(1, op.inputs.size());
    const auto output_places = notes.slice(1 + op.inputs.size(), op.outputs.size());
    const auto attrs = notes.slice(1 + op.inputs.size() + op.outputs.size());

    c10::Stack stack;
    stack.reserve(2 * kMaxArguments);
    variable_list saved = context->get_saved_variables();
    auto next_saved = saved.begin();
    for (const Source& source : op.gradient.sources) {
      if (source.kind != Source::kOutputGrad) {
        stack.push_back(or_none(std::move(*next_saved++)));
      } else {
        const int64_t place = output_places[source.index].toInt();
        stack.push_back(place == kNone ? c10::IValue() : or_none(grad_outputs[place]));
      }
    }
    stack.insert(stack.end(), attrs.begin(), attrs.end());

    auto edge = [&](size_t input) {
      return std::count_if(input_dtypes.begin(), input_dtypes.begin() + input,
                           [](const c10::IValue& dtype) { return !dtype.isNone(); });
    };
    for (const int input : op.gradient.targets) {
      const bool wanted = !input_dtypes[input].isNone() && context->needs_input_grad(edge(input));
      stack.push_back(wanted ? input_dtypes[input] : c10::IValue());
    }
    operator_handle(op.gradient.op).callBoxed(&stack);

    // The first argument of forward() is the Recording.
    variable_list grads(1 + edge(op.inputs.size()));
    for (size_t i = 0; i < stack.size(); ++i) {
      if (is_given(stack[i])) grads[1 + edge(op.gradient.targets[i])] = std::move(stack[i]).toTensor();
    }
    return grads;
  }
};

}  // namespace

void run_with_autograd(size_t op_index, c10::DispatchKeySet keys, c10::Stack* stack) {
  const OpSpec& op = op_specs()[op_index];
  const size_t first = stack->size() - argument_count(op);
  c10::SmallVector<at::Tensor, kMaxArguments> inputs;
  bool requires_grad = false;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (!is_given((*stack)[first + i])) continue;
    inputs.push_back((*stack)[first + i].toTensor());
    requires_grad |= inputs.back().requires_grad();
    TORCH_CHECK_NOT_IMPLEMENTED(!inputs.back()._fw_grad(0).defined(), op.qualified_name(),
                                " does not support forward-mode differentiation");
  }
  if (!requires_grad || !at::GradMode::is_enabled()) return run_below_autograd(op_index, keys, stack);

  c10::IValue* attrs = &(*stack)[first + op.inputs.size()];
  c10::SmallVector<bool, kMaxArguments> unasked(op.outputs.size(), false);
  if (op.for_backward != kNone && !attrs[op.for_backward].toBool()) {
    attrs[op.for_backward] = true;
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      const OutputSpec& output = op.outputs[i];
      unasked[i] = output.conditional && (output.gradient_switch == kNone || !attrs[output.gradient_switch].toBool());
    }
  }

  variable_list tracked = Function::apply(Recording{op_index, keys, stack}, at::TensorList(inputs));
  auto next_tracked = tracked.begin();
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    c10::IValue& output = (*stack)[first + i];
    if (is_tracked(op, op.outputs[i]) && is_given(output)) output = std::move(*next_tracked++);
    // What the caller sees must not depend on whether autograd was recording.
    if (unasked[i]) output = c10::IValue();
  }
}

}  // namespace lightop
