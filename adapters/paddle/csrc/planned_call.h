// A call of a declared op that a pass has in mind. It asks the teller about it, and then adds it to the program.
#pragma once

#include <map>

#include "editor.h"
#include "forms.h"

namespace lightop::passes {

struct TensorType {
  TensorType() = default;  // an absent tensor
  TensorType(Ints shape, DataType dtype) : shape(std::move(shape)), dtype(dtype) {}
  explicit TensorType(Value value) : TensorType(shape_of(value), dtype_of(value)) {}

  Ints shape;
  DataType dtype = DataType::UNDEFINED;
};

struct PlannedCall {
  std::string op;
  std::map<std::string, double> attributes;  // those left out take their defaults

  lightop_verdict ask_teller(const Editor& editor, const std::vector<TensorType>& inputs) const {
    Frame frame(declared_op(op));
    fill(frame, inputs);
    return frame.tell(editor.device());
  }

  // Returns its first result, which has the given shape and the first input's dtype. It makes no other, unless
  // `others` says so.
  Value add_to(Editor& editor, std::vector<Value> inputs, const Ints& shape,
               const std::vector<pir::Type>& others = {}) const {
    const OpSpec& spec = declared_op(op);
    pir::Builder& builder = editor.builder();
    Ints input_dtypes;
    for (const Value input : inputs) input_dtypes.push_back(kPaddleDtypes.to_core(dtype_of(input)));
    const int form = earliest_form(spec, inputs.size());
    inputs.resize(count_in_form(spec.inputs, form));
    input_dtypes.resize(inputs.size());
    pir::AttributeMap all{{"input_dtypes", editor.int32_array(input_dtypes)}, {"is_test", builder.bool_attr(true)}};
    for (const AttrSpec& attr : spec.attrs) {
      if (attr.argument.since > form) break;
      const double value = attribute(attr);
      const pir::Attribute by_kind[] = {builder.bool_attr(value != 0), builder.int64_attr(integer(attr)),
                                        builder.float_attr(value), builder.int32_attr(integer(attr))};
      all[attr.name] = by_kind[static_cast<int>(attr.kind)];
    }
    std::vector<pir::Type> results{editor.tensor_type(shape, dtype_of(inputs[0]))};
    results.insert(results.end(), others.begin(), others.end());
    results.resize(spec.outputs.size(), editor.tensor_type({0}, DataType::FLOAT32));
    return editor.add("custom_op." + custom_op_name(spec, form), inputs, all, results)->result(0);
  }

  // Runs an op of one float32 input and one output now, on the host.
  paddle::Tensor evaluate(const std::vector<float>& values, const Ints& shape, const int64_t* strides = nullptr) const {
    Frame frame(declared_op(op));
    fill(frame, {});
    frame.set_input(0, values.data(), LIGHTOP_FLOAT32, shape.size(), shape.data(), strides);
    frame.infer();
    lightop_tensor& view = frame.output(0);
    paddle::Tensor result =
        paddle::empty(Ints(view.shape, view.shape + view.rank), kPaddleDtypes.from_core(view.dtype), phi::CPUPlace());
    view.data = result.data();
    lightop_context context = context_for(result.place());
    std::vector<char> workspace(frame.workspace_size(context));
    context.workspace = workspace.data();
    context.workspace_size = workspace.size();
    frame.run(context);
    return result;
  }

 private:
  int earliest_form(const OpSpec& spec, size_t inputs) const {
    int form = spec.inputs.at(inputs - 1).argument.since;
    for (const AttrSpec& attr : spec.attrs) {
      if (attributes.count(attr.name)) form = std::max(form, attr.argument.since);
    }
    return form;
  }

  double attribute(const AttrSpec& attr) const {
    if (attributes.count(attr.name)) return attributes.at(attr.name);
    return attr.kind == AttrKind::kFloat ? attr.default_real : attr.default_integer;
  }
  int64_t integer(const AttrSpec& attr) const { return attr.kind == AttrKind::kFloat ? 0 : attribute(attr); }

  void fill(Frame& frame, const std::vector<TensorType>& inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) {
      frame.set_input(i, nullptr, kPaddleDtypes.to_core(inputs[i].dtype), inputs[i].shape.size(),
                      inputs[i].shape.data());
    }
    for (size_t i = 0; i < frame.op().attrs.size(); ++i) {
      frame.attr(i).integer = integer(frame.op().attrs[i]);
      frame.attr(i).real = attribute(frame.op().attrs[i]);
    }
  }
};

}  // namespace lightop::passes
