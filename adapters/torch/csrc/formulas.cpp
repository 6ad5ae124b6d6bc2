#include "formulas.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>

namespace lightop {
namespace {

namespace py = pybind11;

py::handle formulas;  // never released: ops may run while Python exits

py::object attr_in_python(const c10::IValue& value, AttrKind kind) {
  if (value.isNone()) return py::none();
  if (kind == AttrKind::kBool) return py::bool_(value.toBool());
  if (kind == AttrKind::kInt) return py::int_(value.toInt());
  if (kind == AttrKind::kFloat) return py::float_(value.toDouble());
  return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(torch::getTHPDtype(value.toScalarType())));
}

// An undefined tensor is None.
py::list tensors_in_python(const Tensors& tensors) {
  py::list list;
  for (const at::Tensor& tensor : tensors) list.append(tensor);
  return list;
}

variable_list tensors_from_python(py::handle sequence) {
  variable_list tensors;
  for (const py::handle each : sequence) tensors.push_back(each.is_none() ? at::Tensor() : each.cast<at::Tensor>());
  return tensors;
}

}  // namespace

PyObject* set_formulas(PyObject*, PyObject* module) {
  formulas = Py_NewRef(module);
  Py_RETURN_NONE;
}

bool outputs_by_formula(Operator target, bool has_tangent, c10::Stack& stack) {
  const OpSpec& op = target.spec();
  const c10::IValue* arguments = target.arguments(stack);
  const py::gil_scoped_acquire locked;
  if (!formulas.attr("replaces_kernel")(op.name, has_tangent, target.on_shard).cast<bool>()) return false;

  py::list inputs, attrs;
  for (size_t i = 0; i < op.inputs.size(); ++i) inputs.append(tensor_or_undefined(arguments[target.input_place(i)]));
  for (size_t i = 0; i < op.attrs.size(); ++i)
    attrs.append(attr_in_python(arguments[target.attr_place(i)], op.attrs[i].kind));
  variable_list outputs = tensors_from_python(formulas.attr("outputs")(op.name, inputs, attrs));
  torch::jit::drop(stack, target.argument_count());
  for (at::Tensor& output : outputs) stack.push_back(or_none(std::move(output)));
  return true;
}

std::optional<variable_list> gradients_by_formula(const RecordedCall& call, const Tensors& operands,
                                                  const Tensors& zeros_with_input_history, ArgumentSet wanted) {
  const OpSpec& op = call.target.spec();
  const py::gil_scoped_acquire locked;
  py::list attrs, is_wanted;
  for (size_t i = 0; i < op.attrs.size(); ++i) attrs.append(attr_in_python(call.attrs[i], op.attrs[i].kind));
  for (size_t i = 0; i < op.inputs.size(); ++i) is_wanted.append(wanted.test(i));
  const py::object grads =
      formulas.attr("gradients")(op.name, tensors_in_python(operands), attrs,
                                 tensors_in_python(zeros_with_input_history), is_wanted, call.target.on_shard);
  if (grads.is_none()) return std::nullopt;
  return tensors_from_python(grads);
}

}  // namespace lightop
