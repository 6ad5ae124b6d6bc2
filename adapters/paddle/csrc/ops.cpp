// Registers each declared op as the Paddle custom op lightop_<name>, with its gradient op.
//
// Paddle has no absent tensors in static programs, so an absent input or output is an empty tensor. An input that
// is updated in place is also an output, after the declared ones.
#include <utility>

#include "recycled_memory.h"
#include "tensors.h"

namespace lightop {
namespace {

using Shape = std::vector<int64_t>;
using Attrs = std::vector<paddle::any>;

// Not PD_CHECK, whose message the predictor loses.
template <class Body>
void with_paddle_errors(Body body) {
  try {
    body();
  } catch (const Refusal& refusal) {
    if (refusal.status == LIGHTOP_INVALID_VALUE) PADDLE_THROW(common::errors::InvalidArgument("%s", refusal.what()));
    if (refusal.status == LIGHTOP_INVALID_TYPE) PADDLE_THROW(common::errors::InvalidType("%s", refusal.what()));
    PADDLE_THROW(common::errors::PreconditionNotMet("%s", refusal.what()));
  }
}

// Every op has these three attributes after its declared ones.
struct ExtraAttrs {
  explicit ExtraAttrs(const Attrs& attrs)
      : input_dtypes(paddle::any_cast<const std::vector<int>&>(attrs.at(attrs.size() - 3))),
        wanted_grads(paddle::any_cast<int>(attrs.at(attrs.size() - 2))),
        is_test(paddle::any_cast<bool>(attrs.back())) {}

  // Zero for an absent input. It also spares backward from keeping a tensor just for its dtype.
  const std::vector<int>& input_dtypes;
  int wanted_grads;  // a bit for each input
  // Paddle sets every attribute of this name when it saves a program for inference.
  bool is_test;
};

const OpSpec& op_in_force(const OpSpec& op, const ExtraAttrs& extra) {
  if (!extra.is_test || op.evaluation == kNone) return op;
  const OpSpec& evaluation = op_specs()[op.evaluation];
  for (size_t i = 0; i < evaluation.inputs.size(); ++i) {
    if (!evaluation.inputs[i].optional && extra.input_dtypes.at(i) == LIGHTOP_NONE) return op;
  }
  return evaluation;
}

// One call of a forward op or of its gradient op. Both get the forward op's attributes.
class PaddleCall {
 public:
  PaddleCall(const OpSpec& registered, bool is_gradient, const Attrs& attrs)
      : extra_(attrs),
        forward_(op_in_force(registered, extra_)),
        is_gradient_(is_gradient),
        attrs_(attrs),
        frame_(is_gradient ? op_specs()[forward_.gradient.op] : forward_) {
    if (!is_gradient) {
      for (size_t i = 0; i < forward_.attrs.size(); ++i) copy_attr(i, i);
      return;
    }
    size_t next = 0;
    for (const int attr : forward_.gradient.attrs) copy_attr(attr, next++);
    for (const int input : forward_.gradient.targets) {
      frame_.attr(next++).integer = extra_.wanted_grads >> input & 1 ? extra_.input_dtypes.at(input) : LIGHTOP_NONE;
    }
  }

  std::vector<Shape> infer_shapes(const std::vector<Shape>& shapes) {
    for (size_t i = 0; i < shapes.size(); ++i) {
      if (has_input(i)) frame_.set_input(i, nullptr, noted_dtype(i), shapes[i].size(), shapes[i].data());
    }
    infer_quietly();
    std::vector<Shape> results;
    for (size_t i = 0; i < frame_.op().outputs.size(); ++i) results.push_back(output_shape(i));
    return results;
  }

  std::vector<DataType> infer_dtypes(const std::vector<DataType>& dtypes) {
    for (size_t i = 0; i < dtypes.size(); ++i) {
      if (has_input(i)) frame_.set_input(i, nullptr, kPaddleDtypes.to_core(dtypes[i]), LIGHTOP_UNKNOWN, nullptr);
    }
    infer_quietly();
    std::vector<DataType> results;
    for (size_t i = 0; i < frame_.op().outputs.size(); ++i) results.push_back(output_dtype(i));
    return results;
  }

  void run(paddle::CustomOpKernelContext& kernel) {
    std::vector<paddle::Tensor> inputs;
    for (size_t i = 0; i < frame_.op().inputs.size(); ++i) {
      const paddle::Tensor& given = kernel.InputAt(kernel.InputRangeAt(i).first);
      if (!has_input(i) || !given.defined() || (!given.has_allocation() && given.numel() != 0)) continue;
      if (!inputs.empty() && given.place() != inputs[0].place()) {
        throw wrong_device(frame_.op(), i, inputs[0].place().DebugString(), given.place().DebugString());
      }
      const paddle::Tensor& tensor = inputs.emplace_back(in_plain_layout(given));
      frame_.set_input(i, tensor.numel() > 0 ? tensor.data() : nullptr, kPaddleDtypes.to_core(tensor.dtype()),
                       tensor.dims().size(), tensor.dims().Get(),
                       tensor.is_contiguous() ? nullptr : tensor.strides().Get());
    }
    frame_.infer();

    auto allocate = [&](const Shape& shape, DataType dtype) {
      const bool recycles = extra_.is_test && inputs[0].is_cpu();
      return recycles ? RecycledMemory::empty(shape, dtype) : paddle::empty(shape, dtype, inputs[0].place());
    };
    lightop_context context = context_for(inputs[0]);
    context.workspace_size = frame_.workspace_size(context);
    paddle::Tensor workspace;
    if (context.workspace_size > 0) {
      workspace = allocate({static_cast<int64_t>(context.workspace_size)}, DataType::UINT8);
      context.workspace = workspace.data();
    }
    std::vector<paddle::Tensor> outputs;
    for (size_t i = 0; i < frame_.op().outputs.size(); ++i) {
      paddle::Tensor& output = outputs.emplace_back(allocate(output_shape(i), output_dtype(i)));
      if (output.numel() > 0) frame_.output(i).data = output.data();
    }
    frame_.run(context);
    kernel.ValidateAndAssignOutputs(outputs);
  }

 private:
  // An exception while a program is being built ends the process. So a refused call is left without
  // outputs, and its kernel reports it. The Python functions check first, and report it sooner.
  void infer_quietly() {
    try {
      frame_.infer();
    } catch (const Refusal&) {
    }
  }

  void copy_attr(size_t from, size_t to) {
    if (extra_.is_test && forward_.attrs[from].training_only) return;
    const paddle::any& value = attrs_[from];
    switch (forward_.attrs[from].kind) {
      case AttrKind::kBool:
        frame_.attr(to).integer = paddle::any_cast<bool>(value);
        break;
      case AttrKind::kInt:
        frame_.attr(to).integer = paddle::any_cast<int64_t>(value);
        break;
      case AttrKind::kFloat:
        frame_.attr(to).real = paddle::any_cast<float>(value);
        break;
      case AttrKind::kDtype:
        frame_.attr(to).integer = paddle::any_cast<int>(value);
    }
  }

  Source source_of(size_t input) const {
    return is_gradient_ ? forward_.gradient.sources[input] : Source{Source::kInput, static_cast<int>(input)};
  }

  int32_t noted_dtype(size_t input) const {
    const Source source = source_of(input);
    return source.kind == Source::kInput ? extra_.input_dtypes.at(source.index) : LIGHTOP_UNKNOWN;
  }

  bool has_input(size_t input) const {
    const Source source = source_of(input);
    if (source.kind != Source::kOutputGrad) return noted_dtype(input) != LIGHTOP_NONE;
    const int gradient_switch = forward_.outputs[source.index].gradient_switch;
    return gradient_switch == kNone || paddle::any_cast<bool>(attrs_[gradient_switch]);
  }

  Shape output_shape(size_t index) {
    const lightop_tensor& view = frame_.output(index);
    return frame_.produces(index) ? Shape(view.shape, view.shape + view.rank) : Shape{0};
  }

  DataType output_dtype(size_t index) {
    return frame_.produces(index) ? kPaddleDtypes.from_core(frame_.output(index).dtype) : DataType::FLOAT32;
  }

  ExtraAttrs extra_;
  const OpSpec& forward_;
  bool is_gradient_;
  const Attrs& attrs_;
  Frame frame_;
};

// Paddle takes plain function pointers, so each op needs functions of its own.
struct EntryPoints {
  paddle::KernelFunc run;
  paddle::InferShapeFunc infer_shapes;
  paddle::InferDtypeFunc infer_dtypes;
};

template <size_t kOp, bool kIsGradient>
constexpr EntryPoints kEntryPoints{
    [](paddle::CustomOpKernelContext* kernel) {
      with_paddle_errors([&] { PaddleCall(op_specs()[kOp], kIsGradient, kernel->Attrs()).run(*kernel); });
    },
    [](const std::vector<Shape>& shapes, const std::vector<std::vector<Shape>>&, const Attrs& attrs) {
      return PaddleCall(op_specs()[kOp], kIsGradient, attrs).infer_shapes(shapes);
    },
    [](const std::vector<DataType>& dtypes, const std::vector<std::vector<DataType>>&, const Attrs& attrs) {
      return PaddleCall(op_specs()[kOp], kIsGradient, attrs).infer_dtypes(dtypes);
    }};

// Stands for the first derivative that an op lacks. Without it, Paddle would silently treat the results as constants.
template <size_t kOp>
void refuse_gradient(paddle::CustomOpKernelContext*) {
  const int gradient = op_specs()[kOp].gradient.op;
  const OpSpec& op = op_specs()[gradient == kNone ? kOp : gradient];
  with_paddle_errors([&] { throw Refusal(LIGHTOP_UNSUPPORTED, no_gradient_message(op)); });
}

std::string input_name(const InputSpec& input) { return input.optional ? paddle::Optional(input.name) : input.name; }

std::vector<std::string> attr_declarations(const OpSpec& op) {
  constexpr const char* kTypes[] = {"bool", "int64_t", "float", "int"};  // by AttrKind
  std::vector<std::string> declarations;
  for (const AttrSpec& attr : op.attrs) {
    declarations.push_back(std::string(attr.name) + ": " + kTypes[static_cast<int>(attr.kind)]);
  }
  declarations.insert(declarations.end(), {"input_dtypes: std::vector<int>", "wanted_grads: int", "is_test: bool"});
  return declarations;
}

void register_op(const OpSpec& op, EntryPoints forward, EntryPoints backward, paddle::KernelFunc refusal) {
  if (op.is_gradient) return;
  using Names = std::vector<std::string>;
  using InPlace = std::unordered_map<std::string, std::string>;
  auto define = [&](size_t order, Names inputs, Names outputs, EntryPoints entry, InPlace in_place = {}) {
    paddle::OpMetaInfoBuilder(std::string("lightop_") + op.name, order)
        .Inputs(std::move(inputs))
        .Outputs(std::move(outputs))
        .SetInplaceMap(std::move(in_place))
        .Attrs(attr_declarations(op))
        .SetKernelFn(entry.run)
        .SetInferShapeFn(entry.infer_shapes)
        .SetInferDtypeFn(entry.infer_dtypes);
  };
  Names inputs, outputs;
  for (const InputSpec& input : op.inputs) inputs.push_back(input_name(input));
  for (const OutputSpec& output : op.outputs) outputs.push_back(output.name);
  InPlace in_place;
  for (const InputSpec& input : op.inputs) {
    if (input.is_mutable) in_place[input_name(input)] = outputs.emplace_back("new_" + input_name(input));
  }
  define(0, inputs, outputs, forward, in_place);

  Names sources, targets;
  if (op.gradient.op == kNone) {
    sources = inputs;
    for (const std::string& name : outputs) sources.push_back(paddle::Grad(name));
    for (const std::string& name : inputs) targets.push_back(paddle::Grad(name));
    return define(1, sources, targets, {refusal, nullptr, nullptr});
  }
  for (const Source& source : op.gradient.sources) {
    const std::string& name = (source.kind == Source::kInput ? inputs : outputs)[source.index];
    sources.push_back(source.kind == Source::kOutputGrad ? paddle::Grad(name) : name);
  }
  for (const int input : op.gradient.targets) targets.push_back(paddle::Grad(inputs[input]));
  define(1, sources, targets, backward);

  Names second_sources, second_targets;
  for (const std::string& name : targets) second_sources.push_back(paddle::Grad(name));
  for (const std::string& name : sources) second_targets.push_back(paddle::Grad(name));
  define(2, second_sources, second_targets, {refusal, nullptr, nullptr});
}

template <size_t... kOps>
bool register_ops(std::index_sequence<kOps...>) {
  (register_op(op_specs()[kOps], kEntryPoints<kOps, false>, kEntryPoints<kOps, true>, refuse_gradient<kOps>), ...);
  return true;
}

const bool registered = register_ops(std::make_index_sequence<kOpCount>{});

}  // namespace
}  // namespace lightop
