#include "gradient_node.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "formulas.h"

namespace lightop {
namespace {

// The keys that send every operator through the transforms of torch.func, while one is running.
constexpr c10::DispatchKeySet kTransformModes({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                               c10::DispatchKey::FuncTorchDynamicLayerBackMode});

// Whether it is a batch of gradients or has a tangent, which no kernel reads.
bool is_transformed(const at::Tensor& grad) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return grad.defined() && (grad.key_set().has_any(kWrappers) || grad._fw_grad(0).defined());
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

bool saves_every_input(const OpSpec& op) {
  const auto is_input = [](const Source& source) { return source.kind == Source::kInput; };
  const size_t count = std::count_if(op.gradient.sources.begin(), op.gradient.sources.end(), is_input);
  return count == op.inputs.size() && !op.updates_inputs();
}

// Runs forward again, on the inputs among the gradient op's operands, and puts its outputs beside them.
void remake_outputs(const RecordedCall& call, Tensors& operands) {
  const Operator target = call.target;
  const std::vector<Source>& sources = target.spec().gradient.sources;
  c10::Stack stack(target.argument_count());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].kind == Source::kInput) stack[target.input_place(sources[i].index)] = or_none(operands[i]);
  }
  for (size_t i = 0; i < call.attrs.size(); ++i) stack[target.attr_place(i)] = call.attrs[i];
  if (target.on_shard) {
    stack[target.output_shard_place()] = call.output_shard;
    stack[target.input_shard_place()] = call.input_shard;
  }
  const at::NoGradGuard unrecorded;
  const c10::impl::ExcludeDispatchKeyGuard untransformed(kTransformModes);
  target.handle().callBoxed(&stack);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].kind == Source::kOutput) operands[i] = tensor_or_undefined(stack[sources[i].index]);
  }
}

}  // namespace

Tensors RecordedCall::operands(Tensors saved, bool were_edited, variable_list grad_outputs) const {
  Tensors operands;
  auto next_saved = saved.begin();
  for (const Source& source : target.spec().gradient.sources) {
    if (source.kind != Source::kOutputGrad) {
      operands.push_back(std::move(*next_saved++));
    } else {
      const int place = grad_places[source.index];
      operands.push_back(place == kNone ? at::Tensor() : std::move(grad_outputs[place]));
    }
  }
  if (were_edited) remake_outputs(*this, operands);
  return operands;
}

variable_list RecordedCall::run_gradient_op(Tensors operands, ArgumentSet wanted) const {
  const OpSpec& op = target.spec();
  const Operator gradient{static_cast<size_t>(op.gradient.op), target.on_shard};
  c10::Stack stack(gradient.argument_count());
  for (size_t i = 0; i < operands.size(); ++i) {
    const Source& source = op.gradient.sources[i];
    for (const SolePath path : op.gradient.sole_paths) {
      if (source.kind == Source::kOutputGrad && source.index == path.output && !operands[i].defined())
        wanted[path.input] = false;
    }
    const int layout = source.kind == Source::kOutputGrad ? op.outputs[source.index].channels_last : kNone;
    if (layout != kNone) operands[i] = in_layout(std::move(operands[i]), attrs[layout].toBool());
    stack[gradient.input_place(i)] = or_none(std::move(operands[i]));
  }
  for (const SharedAttr attr : op.gradient.attrs) stack[gradient.attr_place(attr.in_gradient)] = attrs[attr.in_forward];

  variable_list grads(op.inputs.size());
  for (const auto [input, dtype_attr] : op.gradient.targets) {
    if (!wanted[input]) continue;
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

void GradientNode::save(const Tensors& inputs, const c10::IValue* outputs) {
  saved_.reserve(op.gradient.sources.size());
  for (const Source& source : op.gradient.sources) {
    if (source.kind == Source::kInput) saved_.emplace_back(inputs[source.index], /*is_input=*/true, false);
    if (source.kind != Source::kOutput) continue;
    const at::Tensor output = tensor_or_undefined(outputs[source.index]);
    const bool has_this_history = call.grad_places[source.index] != kNone;
    saved_.emplace_back(output, /*is_input=*/false, has_this_history);
    if (has_this_history && saves_every_input(op)) {
      const c10::VariableVersion& counter = output.unsafeGetTensorImpl()->version_counter();
      watched_.push_back({counter, counter.current_version()});
    }
  }
}

void GradientNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (Saved& saved : saved_) saved.variable.reset_data();
}

bool GradientNode::outputs_were_edited() const {
  return std::any_of(watched_.begin(), watched_.end(),
                     [](const Watched& output) { return output.counter.current_version() != output.version; });
}

Tensors GradientNode::unpacked() {
  const std::lock_guard lock(mutex_);
  Tensors tensors;
  for (const Saved& saved : saved_) tensors.push_back(needs(saved) ? saved.variable.unpack(getptr()) : at::Tensor());
  return tensors;
}

ArgumentSet GradientNode::wanted_inputs() const {
  ArgumentSet wanted;
  for (const Target& target : op.gradient.targets) wanted[target.input] = task_should_compute_output(target.input);
  return wanted;
}

// What is computed from these depends on the call's inputs as autograd sees it, although the inputs may be long freed.
Tensors GradientNode::zeros_with_input_history() const {
  const c10::impl::ExcludeDispatchKeyGuard untransformed(kTransformModes);
  Tensors zeros(op.inputs.size());
  for (const Target& target : op.gradient.targets) {
    const torch::autograd::Edge& edge = next_edge(target.input);
    if (!edge.is_valid()) continue;
    const torch::autograd::InputMetadata& input = edge.function->input_metadata(edge.input_nr);
    const at::Tensor zero = at::zeros({}, input.options().dtype(call.input_dtypes[target.input]));
    zeros[target.input] = torch::autograd::make_variable(zero.expand_symint(input.shape_as_dim_vector()), edge);
  }
  return zeros;
}

variable_list GradientNode::apply(variable_list&& grad_outputs) {
  TORCH_CHECK(op.gradient.op != kNone, no_gradient_message(op));
  if (std::none_of(grad_outputs.begin(), grad_outputs.end(), std::mem_fn(&at::Tensor::defined)))
    return variable_list(op.inputs.size());

  // Grad mode is on in backward only with create_graph.
  const bool needs_formula =
      at::GradMode::is_enabled() || std::any_of(grad_outputs.begin(), grad_outputs.end(), is_transformed);
  Tensors operands = call.operands(unpacked(), outputs_were_edited(), std::move(grad_outputs));
  const ArgumentSet wanted = wanted_inputs();
  if (needs_formula) {
    if (auto grads = gradients_by_formula(call, operands, zeros_with_input_history(), wanted)) return std::move(*grads);
  }
  return call.run_gradient_op(std::move(operands), wanted);
}

void GradientNode::compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const {
  TORCH_CHECK(op.gradient.op != kNone, no_gradient_message(op));
  args.collect(static_cast<uint64_t>(call.target.index));
  args.collect(outputs_were_edited());
  // A "nested" number is part of the key, where any other would become an input of the graph.
  for (const c10::IValue& attr : call.attrs) args.collect(attr, /*nested=*/true);
  for (const c10::IValue* shard : {&call.output_shard, &call.input_shard}) args.collect(*shard, /*nested=*/true);
  for (size_t i = 0; i < op.inputs.size(); ++i) args.collect(call.input_dtypes[i]);
  for (const Saved& saved : saved_) {
    if (needs(saved)) args.collect(saved.variable, saved.has_this_history);
  }
}

variable_list GradientNode::apply_with_saved(const variable_list& grad_outputs,
                                             torch::dynamo::autograd::SwapSavedVariables& swap) {
  namespace compiled = torch::dynamo::autograd;
  for (Saved& saved : saved_) {
    if (needs(saved)) swap.before(saved.variable);
  }
  std::vector<c10::IValue> arguments;
  for (at::Tensor& tensor : unpacked()) arguments.push_back(or_none(std::move(tensor)));

  // The graph outlives this node, so its function has a copy of the call.
  auto function = [call = call, were_edited = outputs_were_edited(), wanted = wanted_inputs()](
                      const variable_list& grads, const std::vector<c10::IValue>& arguments) {
    if (std::none_of(grads.begin(), grads.end(), std::mem_fn(&at::Tensor::defined)))
      return variable_list(call.target.spec().inputs.size());
    Tensors saved;
    for (const c10::IValue& argument : arguments) saved.push_back(tensor_or_undefined(argument));
    return call.run_gradient_op(call.operands(std::move(saved), were_edited, grads), wanted);
  };
  const auto& compiler = compiled::getPyCompilerInterface();
  const std::vector<at::TypePtr> schema(arguments.size(), at::OptionalType::ofTensor());
  const std::string bound = compiler->bind_function(swap.get_py_compiler(), c10::str("_lightop_", op.name, "_"),
                                                    std::move(function), schema, /*is_custom_function=*/true);
  const c10::IValue results = compiled::IValuePacker<std::vector<std::optional<compiled::InputMetadata>>>::pack(
      compiled::get_input_metadata(next_edges()));
  variable_list grads =
      compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, grad_outputs, arguments, results);

  for (Saved& saved : saved_) {
    if (needs(saved)) swap.after(saved.variable);
  }
  return grads;
}

}  // namespace lightop
