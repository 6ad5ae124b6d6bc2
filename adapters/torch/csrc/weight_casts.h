// Autocast's casts of weights, many to a launch.
#pragma once

#include <torch/csrc/python_headers.h>

namespace lightop {

// lower_weights(tensors) puts those that autocast would cast and keep into its cache. It passes over any other item.
PyObject* lower_weights(PyObject*, PyObject* tensors);

// is_lowered(tensor) -> whether it is such a one, and the cache has it in the dtype that is now in force.
PyObject* is_lowered(PyObject*, PyObject* tensor);

}  // namespace lightop
