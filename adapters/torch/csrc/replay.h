// Spares a fused layer the Python of its steps.
//
// What most steps do follows from their tensors' shapes, strides and dtypes: they decline, or call one op. So the first
// call of each kind runs the step and notes that, and later ones compare those facts in C++ and call the op at once.
#pragma once

#include <torch/csrc/python_headers.h>

#include "adapter.h"

namespace lightop {

// replaying(attempt, history, run_bits, decline_bits) -> a function that stands in for attempt(layer, *arguments).
// `history` has bits for each layer, by its id. A call is replayed only for a layer that has all of those `run_bits`,
// or for a refusal `decline_bits`, that the layer had from which it was learnt.
PyObject* replaying(PyObject*, PyObject* args);

// A step's calls reach these. `arguments` are the op's, and `outputs` is a tuple.
void note_call(Operator target, const c10::Stack& arguments);
void note_outputs(PyObject* outputs);
void note_seed(const at::Tensor& seed);

at::Tensor draw_seed(c10::Device device);

}  // namespace lightop
