// What a fused layer asks of its parts on each call. In Python these cost more than its ops do.
#pragma once

#include <torch/csrc/python_headers.h>

namespace lightop {

// member(module_getattr, owner, name) -> getattr(owner, name). Python finds a module's parts, parameters and buffers
// only after its own search has raised.
PyObject* member(PyObject*, PyObject* const* args, Py_ssize_t count);

// is_plain(marker, absent, empty, layer, stock) -> whether the layer's class is `stock` or a marked subclass, and it
// has none of the attributes named in `absent`, and only empty dicts in those named in `empty`.
PyObject* is_plain(PyObject*, PyObject* const* args, Py_ssize_t count);

}  // namespace lightop
