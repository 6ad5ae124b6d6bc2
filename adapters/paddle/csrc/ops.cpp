// Registers each form of each declared op as a Paddle custom op, with its gradient op.
//
// Paddle has no absent tensors in static programs, so an absent input or output is an empty tensor. An input that
// is updated in place is also an output, after the declared ones.
#include <cstring>
#include <utility>

#include "forms.h"
#include "recycled_memory.h"

namespace lightop {
namespace {

using Shape = std::vector<int64_t>;
using Attrs = std::vector<paddle::any>;

const OpSpec& op_in_force(const OpSpec& op, bool is_test, const InputNotes& notes) {
  if (!is_test || op.evaluation == kNone) return op;
  const OpSpec& evaluation = op_specs()[op.evaluation];
  for (size_t i = 0; i < evaluation.inputs.size(); ++i) {
    if (!evaluation.inputs[i].optional && notes.dtype(i) == LIGHTOP_NONE) return op;
  }
  return evaluation;
}

// Those of the gradient op.
size_t count_outputs_in_form(const OpSpec& forward, int form) {
  const std::vector<Target>& targets = forward.gradient.targets;
  return std::count_if(targets.begin(), targets.end(),
                       [&](Target target) { return forward.inputs[target.input].argument.since <= form; });
}

// One call of a forward op or of its gradient op. Both get the forward op's attributes, then `input_dtypes`, and then
// `is_test`, which Paddle sets wherever it finds it when it saves a program for inference.
class PaddleCall {
 public:
  PaddleCall(Form form, bool is_gradient, const Attrs& attrs)
      : registered_(op_specs()[form.op]),
        form_(form.number),
        is_gradient_(is_gradient),
        attrs_(attrs),
        notes_(paddle::any_cast<const std::vector<int>&>(attrs.at(attrs.size() - 2)),
               count_in_form(registered_.inputs, form_)),
        is_test_(paddle::any_cast<bool>(attrs.back())),
        forward_(op_in_force(registered_, is_test_, notes_)),
        frame_(is_gradient ? op_specs()[forward_.gradient.op] : forward_),
        output_count_(is_gradient ? count_outputs_in_form(forward_, form_) : forward_.outputs.size()) {
    if (!is_gradient) {
      for (size_t i = 0; i < forward_.attrs.size(); ++i) copy_attr(i, i);
      return;
    }
    for (const SharedAttr attr : forward_.gradient.attrs) copy_attr(attr.in_forward, attr.in_gradient);
    for (const auto [input, dtype_attr] : forward_.gradient.targets) {
      if (notes_.needs_gradient(input)) frame_.attr(dtype_attr).integer = notes_.dtype(input);
    }
  }

  std::vector<Shape> infer_shapes(const std::vector<Shape>& shapes) {
    for (size_t i = 0; i < shapes.size(); ++i) {
      if (has_input(i)) frame_.set_input(i, nullptr, noted_dtype(i), shapes[i].size(), shapes[i].data());
    }
    infer_quietly();
    std::vector<Shape> results;
    for (size_t i = 0; i < output_count_; ++i) results.push_back(output_shape(i));
    return results;
  }

  std::vector<DataType> infer_dtypes(const std::vector<DataType>& dtypes) {
    for (size_t i = 0; i < dtypes.size(); ++i) {
      if (has_input(i)) frame_.set_input(i, nullptr, kPaddleDtypes.to_core(dtypes[i]), LIGHTOP_UNKNOWN, nullptr);
    }
    infer_quietly();
    std::vector<DataType> results;
    for (size_t i = 0; i < output_count_; ++i) results.push_back(output_dtype(i));
    return results;
  }

  void run(paddle::CustomOpKernelContext& kernel) {
    std::vector<paddle::Tensor> inputs(count_in_form(frame_.op().inputs, form_));
    for (size_t i = 0; i < inputs.size(); ++i) {
      const paddle::Tensor& given = kernel.InputAt(kernel.InputRangeAt(i).first);
      if (has_input(i) && given.defined() && (given.has_allocation() || given.numel() == 0)) inputs[i] = given;
    }
    const phi::Place place = place_to_run(inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].defined()) read_input(i, inputs[i], place);
      if (!inputs[i].defined() && has_input(i)) inputs[i] = stand_in_for_gradient(i, place);
    }
    frame_.infer();

    auto allocate = [&](const Shape& shape, DataType dtype) {
      return is_test_ && is_cpu(place) ? RecycledMemory::empty(shape, dtype) : empty_on(place, shape, dtype);
    };
    lightop_context context = context_for(place);
    context.workspace_size = frame_.workspace_size(context);
    paddle::Tensor workspace;
    if (context.workspace_size > 0) {
      workspace = allocate({static_cast<int64_t>(context.workspace_size)}, DataType::UINT8);
      context.workspace = workspace.data();
    }
    std::vector<paddle::Tensor> outputs;
    for (size_t i = 0; i < output_count_; ++i) {
      paddle::Tensor& output = outputs.emplace_back(allocate(output_shape(i), output_dtype(i)));
      if (output.numel() > 0) frame_.output(i).data = output.data();
    }
    frame_.run(context);
    kernel.ValidateAndAssignOutputs(outputs);
  }

 private:
  // Replaces `tensor` with a copy where the kernel needs one.
  void read_input(size_t index, paddle::Tensor& tensor, const phi::Place& place) {
    const bool is_mutable = frame_.op().inputs[index].is_mutable;
    const paddle::Tensor plain = in_plain_layout(tensor);
    if (is_mutable && plain.impl() != tensor.impl()) {
      static_cast<phi::DenseTensor&>(*tensor.impl()) = static_cast<const phi::DenseTensor&>(*plain.impl());
    }
    tensor = plain;
    if (tensor.numel() > 0 && tensor.place() != place) {
      if (is_mutable || !is_gpu(place) || !is_on_host(tensor.place())) {
        throw wrong_device(frame_.op(), index, place.DebugString(), tensor.place().DebugString());
      }
      tensor = sent_to(place, tensor);
    }
    const void* data = tensor.numel() > 0 ? tensor.data() : nullptr;
    const int32_t dtype = kPaddleDtypes.to_core(tensor.dtype());
    if (!is_gradient_ && notes_.is_view(index)) {
      const Shape layout = notes_.view_layout(index);
      frame_.set_input(index, data, dtype, layout.size() / 2, layout.data(), layout.data() + layout.size() / 2);
    } else {
      frame_.set_input(index, data, dtype, tensor.dims().size(), tensor.dims().Get(),
                       tensor.is_contiguous() ? nullptr : tensor.strides().Get());
    }
  }

  // Zeros, for an output that has inputs of its own. Any other's gradient stays absent.
  paddle::Tensor stand_in_for_gradient(size_t index, const phi::Place& place) {
    const Source source = source_of(index);
    const int own_input = source.kind == Source::kOutputGrad ? forward_.outputs[source.index].own_input : kNone;
    if (own_input == kNone || !notes_.has_layout(own_input)) return {};
    const Shape layout = notes_.view_layout(own_input);
    paddle::Tensor zero = paddle::zeros({1}, DataType::FLOAT32, place);
    const size_t rank = layout.size() / 2;
    frame_.set_input(index, zero.data(), LIGHTOP_FLOAT32, rank, layout.data(), layout.data() + rank);
    return zero;
  }

  // An exception while a program is being built ends the process. So a refused call is left without
  // outputs, and its kernel reports it. The Python functions check first, and report it sooner.
  void infer_quietly() {
    try {
      frame_.infer();
    } catch (const Refusal&) {
    }
  }

  // Null for one that this form lacks. An evaluation op has only some of the registered op's attributes.
  const paddle::any* find_attr(size_t index) const {
    const AttrSpec& attr = forward_.attrs[index];
    if (attr.argument.since > form_) return nullptr;
    while (std::strcmp(registered_.attrs.at(index).name, attr.name) != 0) ++index;
    return &attrs_[index];
  }

  void copy_attr(size_t from, size_t to) {
    if (is_test_ && forward_.attrs[from].training_only) {
      frame_.attr(to).integer = frame_.attr(to).real = 0;
      return;
    }
    if (!find_attr(from)) return;
    const paddle::any& value = *find_attr(from);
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
    return source.kind == Source::kInput ? notes_.dtype(source.index) : LIGHTOP_UNKNOWN;
  }

  bool has_input(size_t input) const {
    const Source source = source_of(input);
    if (source.kind != Source::kOutputGrad) return noted_dtype(input) != LIGHTOP_NONE;
    const OutputSpec& output = forward_.outputs[source.index];
    if (output.own_input != kNone && notes_.dtype(output.own_input) == LIGHTOP_NONE) return false;
    return output.gradient_switch == kNone || paddle::any_cast<bool>(*find_attr(output.gradient_switch));
  }

  Shape output_shape(size_t index) {
    const lightop_tensor& view = frame_.output(index);
    return frame_.produces(index) ? Shape(view.shape, view.shape + view.rank) : Shape{0};
  }

  DataType output_dtype(size_t index) {
    return frame_.produces(index) ? kPaddleDtypes.from_core(frame_.output(index).dtype) : DataType::FLOAT32;
  }

  const OpSpec& registered_;
  int form_;
  bool is_gradient_;
  const Attrs& attrs_;
  InputNotes notes_;
  bool is_test_;
  const OpSpec& forward_;
  Frame frame_;
  size_t output_count_;
};

// Paddle takes plain function pointers, so each form needs functions of its own.
struct EntryPoints {
  paddle::KernelFunc run;
  paddle::InferShapeFunc infer_shapes;
  paddle::InferDtypeFunc infer_dtypes;
};

template <size_t kForm, bool kIsGradient>
constexpr EntryPoints kEntryPoints{
    [](paddle::CustomOpKernelContext* kernel) {
      with_paddle_errors([&] { PaddleCall(kForms[kForm], kIsGradient, kernel->Attrs()).run(*kernel); });
    },
    [](const std::vector<Shape>& shapes, const std::vector<std::vector<Shape>>&, const Attrs& attrs) {
      return PaddleCall(kForms[kForm], kIsGradient, attrs).infer_shapes(shapes);
    },
    [](const std::vector<DataType>& dtypes, const std::vector<std::vector<DataType>>&, const Attrs& attrs) {
      return PaddleCall(kForms[kForm], kIsGradient, attrs).infer_dtypes(dtypes);
    }};

// Stands for the first derivative that an op lacks. Without it, Paddle would silently treat the results as constants.
template <int kOp>
void refuse_gradient(paddle::CustomOpKernelContext*) {
  const int gradient = op_specs()[kOp].gradient.op;
  const OpSpec& op = op_specs()[gradient == kNone ? kOp : gradient];
  with_paddle_errors([&] { throw Refusal(LIGHTOP_UNSUPPORTED, no_gradient_message(op)); });
}

std::string input_name(const InputSpec& input) { return input.optional ? paddle::Optional(input.name) : input.name; }

std::vector<std::string> attr_declarations(const OpSpec& op, int form) {
  constexpr const char* kTypes[] = {"bool", "int64_t", "float", "int"};  // by AttrKind
  std::vector<std::string> declarations;
  for (const AttrSpec& attr : op.attrs) {
    if (attr.argument.since > form) break;
    declarations.push_back(std::string(attr.name) + ": " + kTypes[static_cast<int>(attr.kind)]);
  }
  declarations.insert(declarations.end(), {"input_dtypes: std::vector<int>", "is_test: bool"});
  return declarations;
}

void register_form(Form form, EntryPoints forward, EntryPoints backward, paddle::KernelFunc refusal) {
  const OpSpec& op = op_specs()[form.op];
  using Names = std::vector<std::string>;
  using InPlace = std::unordered_map<std::string, std::string>;
  auto define = [&](size_t order, Names inputs, Names outputs, EntryPoints entry, InPlace in_place = {}) {
    paddle::OpMetaInfoBuilder(custom_op_name(op, form.number), order)
        .Inputs(std::move(inputs))
        .Outputs(std::move(outputs))
        .SetInplaceMap(std::move(in_place))
        .Attrs(attr_declarations(op, form.number))
        .SetKernelFn(entry.run)
        .SetInferShapeFn(entry.infer_shapes)
        .SetInferDtypeFn(entry.infer_dtypes);
  };
  Names inputs, outputs;
  for (const OutputSpec& output : op.outputs) outputs.push_back(output.name);
  InPlace in_place;
  for (const InputSpec& input : op.inputs) {
    if (input.argument.since > form.number) break;
    inputs.push_back(input_name(input));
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
  for (size_t i = 0; i < count_in_form(op_specs()[op.gradient.op].inputs, form.number); ++i) {
    const Source source = op.gradient.sources[i];
    const std::string& name = (source.kind == Source::kInput ? inputs : outputs)[source.index];
    sources.push_back(source.kind == Source::kOutputGrad ? paddle::Grad(name) : name);
  }
  for (size_t i = 0; i < count_outputs_in_form(op, form.number); ++i)
    targets.push_back(paddle::Grad(inputs[op.gradient.targets[i].input]));
  define(1, sources, targets, backward);

  Names second_sources, second_targets;
  for (const std::string& name : targets) second_sources.push_back(paddle::Grad(name));
  for (const std::string& name : sources) second_targets.push_back(paddle::Grad(name));
  define(2, second_sources, second_targets, {refusal, nullptr, nullptr});
}

template <size_t... kEach>
bool register_forms(std::index_sequence<kEach...>) {
  (register_form(kForms[kEach], kEntryPoints<kEach, false>, kEntryPoints<kEach, true>,
                 refuse_gradient<kForms[kEach].op>),
   ...);
  return true;
}

const bool registered = register_forms(std::make_index_sequence<std::size(kForms)>{});

// Does nothing to a buffer, in place. If `anchor` is random, the predictor folds neither this op nor what reads its
// result.
const auto variable = paddle::OpMetaInfoBuilder("lightop_variable", 0)
                          .Inputs({"buffer", "anchor"})
                          .Outputs({"same_buffer"})
                          .SetInplaceMap({{"buffer", "same_buffer"}})
                          .SetKernelFn([](paddle::CustomOpKernelContext*) {});

}  // namespace
}  // namespace lightop
