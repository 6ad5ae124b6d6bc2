// A short cut from Python to the dispatcher. Models are bound by the host as often as by the GPU, and
// parsing arguments in torch.ops costs more than the rest of a call.
#include <ATen/PythonTorchFunctionTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/object_ptr.h>

#include "adapter.h"
#include "formulas.h"
#include "layers.h"
#include "replay.h"
#include "splits.h"
#include "weight_casts.h"

namespace lightop {
namespace {

// These return whether the value needs no converting. `slot` begins as None.
bool read_input(PyObject* value, const InputSpec& input, c10::IValue& slot) {
  if (!THPVariable_CheckExact(value)) return value == Py_None && input.optional;
  slot = THPVariable_Unpack(value);
  return true;
}

bool read_attr(PyObject* value, AttrKind kind, c10::IValue& slot) {
  int overflow = 0;
  if (kind == AttrKind::kBool && PyBool_Check(value)) {
    slot = value == Py_True;
  } else if (kind == AttrKind::kInt && PyLong_Check(value) && !PyBool_Check(value)) {
    slot = static_cast<int64_t>(PyLong_AsLongLongAndOverflow(value, &overflow));
  } else if (kind == AttrKind::kFloat && PyFloat_CheckExact(value)) {
    slot = PyFloat_AS_DOUBLE(value);
  } else if (kind == AttrKind::kDtype && THPDtype_Check(value)) {
    slot = reinterpret_cast<THPDtype*>(value)->scalar_type;
  } else {
    return kind == AttrKind::kDtype && value == Py_None;
  }
  return overflow == 0;
}

c10::IValue default_of(const AttrSpec& attr) {
  if (attr.kind == AttrKind::kBool) return attr.default_integer != 0;
  if (attr.kind == AttrKind::kInt) return attr.default_integer;
  return attr.kind == AttrKind::kFloat ? c10::IValue(attr.default_real) : c10::IValue();
}

// try_call(op_index, arguments) -> the tuple of outputs, or None for a call that torch.ops must handle:
// one with tensor subclasses, a torch function mode, or values that need converting.
PyObject* try_call(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(args[1]) && PyLong_AsSize_t(args[0]) < kOpCount,
                   "try_call takes an op's index and a tuple");
  const Operator target{PyLong_AsSize_t(args[0])};
  const OpSpec& op = target.spec();
  const size_t given = PyTuple_GET_SIZE(args[1]);
  if (!op.takes_in_python(given) || at::impl::torch_function_mode_enabled()) Py_RETURN_NONE;

  c10::Stack stack(target.argument_count());
  for (const InputSpec& input : op.inputs) {
    const size_t place = op.place_in_python(input.argument);
    if (place < given && !read_input(PyTuple_GET_ITEM(args[1], place), input, stack[input.argument.position]))
      Py_RETURN_NONE;
  }
  for (const AttrSpec& attr : op.attrs) {
    c10::IValue& slot = stack[attr.argument.position];
    if (const size_t place = op.place_in_python(attr.argument); place >= given) {
      slot = default_of(attr);
    } else if (!read_attr(PyTuple_GET_ITEM(args[1], place), attr.kind, slot)) {
      Py_RETURN_NONE;
    }
  }
  note_call(target, stack);
  {
    const pybind11::gil_scoped_release unlocked;
    target.handle().callBoxed(&stack);
  }

  THPObjectPtr outputs(PyTuple_New(stack.size()));
  for (size_t i = 0; outputs && i < stack.size(); ++i) {
    PyObject* output = is_given(stack[i]) ? THPVariable_Wrap(std::move(stack[i]).toTensor()) : Py_NewRef(Py_None);
    if (!output) return nullptr;
    PyTuple_SET_ITEM(outputs.get(), i, output);
  }
  note_outputs(outputs.get());
  return outputs.release();
  END_HANDLE_TH_ERRORS
}

// try_draw_seed(x) -> what _backend.draw_seed returns, or None as above.
PyObject* try_draw_seed(PyObject*, PyObject* x) {
  HANDLE_TH_ERRORS
  if (!THPVariable_CheckExact(x) || at::impl::torch_function_mode_enabled()) Py_RETURN_NONE;
  at::Tensor seed;
  {
    const pybind11::gil_scoped_release unlocked;
    seed = draw_seed(THPVariable_Unpack(x).device());
  }
  note_seed(seed);
  return THPVariable_Wrap(std::move(seed));
  END_HANDLE_TH_ERRORS
}

// splits(op_index, inputs, outputs, attrs) -> each Split of a valid call, as a tuple. A tensor is its shape or None,
// and an attribute is an integer.
PyObject* describe_splits(PyObject*, PyObject* args) {
  HANDLE_TH_ERRORS
  using Shapes = std::vector<std::optional<std::vector<int64_t>>>;
  const auto [op_index, inputs, outputs, attrs] =
      pybind11::handle(args).cast<std::tuple<size_t, Shapes, Shapes, std::vector<int64_t>>>();
  Frame frame(op_specs().at(op_index));
  for (size_t i = 0; i < frame.op().inputs.size(); ++i) {
    if (const auto& shape = inputs.at(i))
      frame.set_input(i, nullptr, LIGHTOP_OTHER_DTYPE, shape->size(), shape->data());
  }
  for (size_t i = 0; i < frame.op().outputs.size(); ++i) {
    if (!outputs.at(i)) continue;
    frame.output(i).dtype = LIGHTOP_OTHER_DTYPE;
    frame.output(i).rank = outputs[i]->size();
    std::copy(outputs[i]->begin(), outputs[i]->end(), frame.output(i).shape);
  }
  for (size_t i = 0; i < frame.op().attrs.size(); ++i) frame.attr(i).integer = attrs.at(i);
  pybind11::list found;
  for (const Split& split : list_splits(frame))
    found.append(pybind11::make_tuple(split.inputs, split.outputs, split.groups));
  return found.release().ptr();
  END_HANDLE_TH_ERRORS
}

PyMethodDef methods[] = {{"try_call", reinterpret_cast<PyCFunction>(try_call), METH_FASTCALL, nullptr},
                         {"try_draw_seed", try_draw_seed, METH_O, nullptr},
                         {"replaying", replaying, METH_VARARGS, nullptr},
                         {"member", reinterpret_cast<PyCFunction>(member), METH_FASTCALL, nullptr},
                         {"is_plain", reinterpret_cast<PyCFunction>(is_plain), METH_FASTCALL, nullptr},
                         {"lower_weights", lower_weights, METH_O, nullptr},
                         {"is_lowered", is_lowered, METH_O, nullptr},
                         {"splits", describe_splits, METH_VARARGS, nullptr},
                         {"set_formulas", set_formulas, METH_O, nullptr},
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "lightop_torch", nullptr, -1, methods};

}  // namespace
}  // namespace lightop

PyMODINIT_FUNC PyInit_lightop_torch() { return PyModule_Create(&lightop::module); }
