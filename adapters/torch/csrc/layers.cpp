#include "layers.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/object_ptr.h>

#include <span>

namespace lightop {
namespace {

std::span<PyObject* const> items_of(PyObject* tuple) {
  return {PySequence_Fast_ITEMS(tuple), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

// Null unless nn.Module's `__getattr__` would give it.
PyObject* registered(PyObject* module_getattr, PyObject* owner, PyObject* name) {
  static PyObject *const kGetattr = PyUnicode_InternFromString("__getattr__"), *const kGetattribute =
                                                                                   PyUnicode_InternFromString(
                                                                                       "__getattribute__");
  static PyObject* const kTables[] = {PyUnicode_InternFromString("_parameters"), PyUnicode_InternFromString("_buffers"),
                                      PyUnicode_InternFromString("_modules")};
  PyTypeObject* const type = Py_TYPE(owner);
  if (_PyType_Lookup(type, kGetattr) != module_getattr || _PyType_Lookup(type, name) ||
      _PyType_Lookup(type, kGetattribute) != _PyType_Lookup(&PyBaseObject_Type, kGetattribute)) {
    return nullptr;
  }
  THPObjectPtr own(PyObject_GenericGetDict(owner, nullptr));
  if (!own) throw python_error();
  if (PyDict_GetItem(own.get(), name)) return nullptr;
  for (PyObject* table_name : kTables) {
    PyObject* table = PyDict_GetItem(own.get(), table_name);
    if (!table || !PyDict_CheckExact(table)) return nullptr;
    if (PyObject* found = PyDict_GetItem(table, name)) return found;
  }
  return nullptr;
}

}  // namespace

PyObject* member(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 && PyUnicode_Check(args[2]), "member takes a function, an object and a name");
  PyObject* found = registered(args[0], args[1], args[2]);
  return found ? Py_NewRef(found) : PyObject_GetAttr(args[1], args[2]);
  END_HANDLE_TH_ERRORS
}

PyObject* is_plain(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 5 && PyUnicode_Check(args[0]) && PyTuple_Check(args[1]) && PyTuple_Check(args[2]),
                   "is_plain takes a name, two tuples of names, a layer and a class");
  PyTypeObject* const type = Py_TYPE(args[3]);
  if (reinterpret_cast<PyObject*>(type) != args[4] &&
      (!_PyType_Lookup(type, args[0]) || items_of(type->tp_bases).back() != args[4])) {
    Py_RETURN_FALSE;
  }
  THPObjectPtr own(PyObject_GenericGetDict(args[3], nullptr));
  if (!own) return nullptr;
  for (PyObject* name : items_of(args[1])) {
    if (PyDict_GetItem(own.get(), name)) Py_RETURN_FALSE;
  }
  for (PyObject* name : items_of(args[2])) {
    PyObject* table = PyDict_GetItem(own.get(), name);
    if (!table || !PyDict_Check(table) || PyDict_GET_SIZE(table) > 0) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
  END_HANDLE_TH_ERRORS
}

}  // namespace lightop
