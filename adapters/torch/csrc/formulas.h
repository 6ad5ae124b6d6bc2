// Reaches the ops' formulas, in _backend/formulas.py, for the transforms that have no kernel.
#pragma once

#include <torch/csrc/python_headers.h>

#include "gradient_node.h"

namespace lightop {

// set_formulas(module), which has the two functions below in Python.
PyObject* set_formulas(PyObject*, PyObject* module);

// Replaces the arguments on the stack with the outputs. Returns false, and leaves them, if the kernel is to run.
bool outputs_by_formula(Operator target, bool has_tangent, c10::Stack& stack);

// Each input's gradient, or nothing if the formula cannot give those of this call.
std::optional<variable_list> gradients_by_formula(const RecordedCall& call, const Tensors& operands,
                                                  const Tensors& zeros_with_input_history, ArgumentSet wanted);

}  // namespace lightop
