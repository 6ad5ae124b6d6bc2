// The two boxed kernels behind every torch.ops.lightop operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "frame.h"

namespace lightop {

constexpr DtypeTable<c10::ScalarType> kTorchDtypes{{c10::ScalarType::Undefined, c10::kFloat, c10::kHalf, c10::kBFloat16,
                                                    c10::kDouble, c10::kChar, c10::kByte, c10::kShort, c10::kInt,
                                                    c10::kLong, c10::kBool, c10::kComplexFloat, c10::kComplexDouble}};

// The top of the stack holds the op's inputs and then its attributes. Kernels replace them with its outputs.
inline size_t argument_count(const OpSpec& op) { return op.inputs.size() + op.attrs.size(); }

inline bool is_given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

inline c10::IValue or_none(at::Tensor tensor) {
  return tensor.defined() ? c10::IValue(std::move(tensor)) : c10::IValue();
}

const c10::OperatorHandle& operator_handle(size_t op_index);

void run_on_device(size_t op_index, c10::DispatchKeySet keys, c10::Stack* stack);
void run_with_autograd(size_t op_index, c10::DispatchKeySet keys, c10::Stack* stack);

}  // namespace lightop
