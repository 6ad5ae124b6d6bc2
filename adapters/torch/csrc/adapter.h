// The two boxed kernels behind every torch.ops.lightop operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "frame.h"

namespace lightop {

constexpr DtypeTable<c10::ScalarType> kTorchDtypes{
    {c10::ScalarType::Undefined, c10::kFloat, c10::kHalf, c10::kBFloat16, c10::kDouble, c10::kChar, c10::kByte,
     c10::kShort, c10::kInt, c10::kLong, c10::kBool, c10::kComplexFloat, c10::kComplexDouble,
     c10::ScalarType::Undefined, c10::kFloat8_e4m3fn, c10::kFloat8_e5m2}};

// An op that can be split is also registered as lightop_shard::<name>, for one rank's part of a distributed call.
// That takes two more arguments, which say where its first output and its first input lie in the whole tensors:
// the global extents, and then the offsets. As arguments, they survive tracing and recomputation. They follow those
// of the op's first form, so that they keep their positions as it grows.
struct Operator {
  static constexpr size_t kShardArguments = 2;

  const OpSpec& spec() const { return op_specs()[index]; }
  const c10::OperatorHandle& handle() const;
  // The top of the stack holds the arguments. Kernels replace them with the outputs.
  size_t argument_count() const { return spec().inputs.size() + spec().attrs.size() + on_shard * kShardArguments; }
  c10::IValue* arguments(c10::Stack& stack) const { return stack.data() + stack.size() - argument_count(); }

  size_t input_place(size_t input) const { return place(spec().inputs[input].argument); }
  size_t attr_place(size_t attr) const { return place(spec().attrs[attr].argument); }
  size_t place(const ArgumentSpec& argument) const {
    return argument.position + (on_shard && argument.since > 1) * kShardArguments;
  }
  size_t output_shard_place() const { return count_in_form(spec().inputs, 1) + count_in_form(spec().attrs, 1); }
  size_t input_shard_place() const { return output_shard_place() + 1; }

  size_t index;
  bool on_shard = false;
};

inline bool is_given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

inline at::Tensor tensor_or_undefined(const c10::IValue& value) {
  return is_given(value) ? value.toTensor() : at::Tensor();
}

inline c10::IValue or_none(at::Tensor tensor) {
  return tensor.defined() ? c10::IValue(std::move(tensor)) : c10::IValue();
}

void run_on_device(Operator target, c10::DispatchKeySet keys, c10::Stack* stack);
void run_with_autograd(Operator target, c10::DispatchKeySet keys, c10::Stack* stack);

}  // namespace lightop
