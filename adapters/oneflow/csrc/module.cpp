// The Python entry point.
#include "adapter.h"

namespace lightop {
namespace {

// Null for one that was left out.
PyObject* find_argument(const OpSpec& op, const ArgumentSpec& argument, PyObject* tuple) {
  const size_t place = op.place_in_python(argument);
  return place < static_cast<size_t>(PyTuple_GET_SIZE(tuple)) ? PyTuple_GET_ITEM(tuple, place) : nullptr;
}

bool read_inputs(const OpSpec& op, PyObject* tuple, of::one::TensorTuple& inputs) {
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    PyObject* value = find_argument(op, op.inputs[i].argument, tuple);
    if (!value || value == Py_None) {
      inputs.push_back(nullptr);
      continue;
    }
    if (!PyObject_TypeCheck(value, of::one::PyTensorObject_Type)) {
      PyErr_Format(PyExc_TypeError, "lightop.%s: %s must be a tensor", op.name, op.inputs[i].name);
      return false;
    }
    const std::unique_ptr<PyObject, void (*)(PyObject*)> alone(PyTuple_Pack(1, value), Py_DecRef);
    if (!alone) return false;
    inputs.push_back(of::one::functional::PyUnpackTensorSequence(alone.get())[0]);
  }
  return true;
}

bool read_attrs(PyObject* tuple, Frame& frame) {
  const OpSpec& op = frame.op();
  for (size_t i = 0; i < op.attrs.size(); ++i) {
    PyObject* value = find_argument(op, op.attrs[i].argument, tuple);
    if (!value) continue;
    if (op.attrs[i].kind == AttrKind::kFloat) {
      frame.attr(i).real = PyFloat_AsDouble(value);
    } else {
      frame.attr(i).integer = PyLong_AsLongLong(value);
    }
    if (PyErr_Occurred()) return false;
  }
  return true;
}

PyObject* call_op(const OpSpec& op, PyObject* arguments) {
  Frame frame(op);
  of::one::TensorTuple inputs;
  if (!read_inputs(op, arguments, inputs) || !read_attrs(arguments, frame)) return nullptr;
  const bool is_recorded =
      of::autograd::GradMode::is_enabled() &&
      std::any_of(inputs.begin(), inputs.end(), [](const auto& tensor) { return tensor && tensor->requires_grad(); });
  if (is_recorded && op.gradient.op == kNone && op.updates_inputs()) throw untracked_write(op);
  if (op.for_backward != kNone) frame.attr(op.for_backward).integer = is_recorded;
  const auto outputs = dispatch(frame, inputs).GetPtrOrThrow();
  PyObject* result = PyTuple_New(outputs->size());
  for (size_t i = 0; result && i < outputs->size(); ++i) {
    PyTuple_SET_ITEM(result, i, (*outputs)[i] ? of::one::PyTensor_New((*outputs)[i]) : Py_NewRef(Py_None));
  }
  return result;
}

// call(op_index, arguments) -> the tuple of outputs. Dtype attributes are the core's numbers.
PyObject* call(PyObject*, PyObject* args) {
  unsigned op_index = 0;
  PyObject* arguments = nullptr;
  if (!PyArg_ParseTuple(args, "IO!", &op_index, &PyTuple_Type, &arguments)) return nullptr;
  if (op_index >= kOpCount) return PyErr_Format(PyExc_ValueError, "there is no op %u", op_index);
  const OpSpec& op = op_specs()[op_index];
  if (!op.takes_in_python(PyTuple_GET_SIZE(arguments))) {
    return PyErr_Format(PyExc_TypeError, "lightop.%s cannot take %zd arguments", op.name, PyTuple_GET_SIZE(arguments));
  }
  try {
    return call_op(op, arguments);
  } catch (const Refusal& refusal) {
    PyErr_SetString(refusal.status == LIGHTOP_INVALID_VALUE  ? PyExc_ValueError
                    : refusal.status == LIGHTOP_INVALID_TYPE ? PyExc_TypeError
                                                             : PyExc_RuntimeError,
                    refusal.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef methods[] = {{"call", call, METH_VARARGS, nullptr}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "lightop_oneflow", nullptr, -1, methods};

}  // namespace
}  // namespace lightop

PyMODINIT_FUNC PyInit_lightop_oneflow() {
  lightop::register_ops();
  lightop::register_gradients();
  return PyModule_Create(&lightop::module);
}
