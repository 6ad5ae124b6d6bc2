// One call into the core, filled in from a framework's tensors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "lightop.h"
#include "op_spec.h"

namespace lightop {

// Each adapter turns this into its framework's ValueError, TypeError or RuntimeError.
struct Refusal : std::runtime_error {
  Refusal(lightop_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  lightop_status status;
};

inline Refusal wrong_device(const OpSpec& op, size_t input, const std::string& wanted, const std::string& given) {
  return {LIGHTOP_INVALID_VALUE, op.qualified_name() + ": " + op.inputs[input].name + " must be on " + wanted +
                                     " like the other tensors, got " + given};
}

inline std::string no_gradient_message(const OpSpec& op) {
  return op.qualified_name() + " has no gradient" + (op.is_gradient ? ": double backward is not supported" : "");
}

// What such an op writes has no history, so differentiating it later would silently give zero.
inline Refusal untracked_write(const OpSpec& op) {
  return {LIGHTOP_UNSUPPORTED,
          no_gradient_message(op) + " and writes in place: detach its inputs, or call it under no_grad"};
}

inline lightop_context make_context(int32_t device, int32_t device_index) {
  lightop_context context{};
  context.struct_size = sizeof context;
  context.device = device;
  context.device_index = device_index;
  return context;
}

class Frame {
 public:
  // All tensors begin absent, and all attributes at their defaults, or zero.
  explicit Frame(const OpSpec& op) : op_(op) {
    for (size_t i = 0; i < op.inputs.size(); ++i) input_list_[i] = cleared(inputs_[i]);
    for (size_t i = 0; i < op.outputs.size(); ++i) output_list_[i] = cleared(outputs_[i]);
    for (size_t i = 0; i < op.attrs.size(); ++i) {
      attrs_[i] = {sizeof(lightop_attr), op.attrs[i].name, op.attrs[i].default_integer, op.attrs[i].default_real};
      attr_list_[i] = &attrs_[i];
    }
    call_ = {sizeof call_, op.name,           input_list_, op.inputs.size(),
             output_list_, op.outputs.size(), attr_list_,  op.attrs.size()};
  }
  Frame(const Frame&) = delete;

  const OpSpec& op() const { return op_; }
  const lightop_tensor& input(size_t index) const { return inputs_[index]; }
  lightop_tensor& output(size_t index) { return outputs_[index]; }
  lightop_attr& attr(size_t index) { return attrs_[index]; }
  bool produces(size_t index) const { return outputs_[index].dtype != LIGHTOP_NONE; }

  // Null `strides` mean a dense tensor.
  void set_input(size_t index, const void* data, int32_t dtype, int rank, const int64_t* shape,
                 const int64_t* strides = nullptr) {
    lightop_tensor& view = inputs_[index];
    view.data = const_cast<void*>(data);
    view.dtype = dtype;
    view.rank = rank;
    if (rank > LIGHTOP_MAX_RANK) return;  // the core refuses it, by name
    int64_t dense_stride = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      view.shape[axis] = shape[axis];
      view.strides[axis] = strides ? strides[axis] : dense_stride;
      dense_stride *= std::max<int64_t>(shape[axis], 1);
    }
  }

  // Checks the call and describes the outputs.
  void infer() { check(lightop_infer(&call_)); }

  size_t workspace_size(const lightop_context& context) const {
    size_t bytes = 0;
    check(lightop_workspace_size(&call_, &context, &bytes));
    return bytes;
  }

  lightop_verdict tell(int32_t device) const {
    lightop_verdict verdict{};
    verdict.struct_size = sizeof verdict;
    check(lightop_tell(&call_, device, &verdict));
    return verdict;
  }

  void run(const lightop_context& context) const { check(lightop_run(&call_, &context)); }

 private:
  static lightop_tensor* cleared(lightop_tensor& view) {
    view.struct_size = sizeof view;
    view.data = nullptr;
    view.dtype = LIGHTOP_NONE;
    view.rank = 0;
    return &view;
  }

  static void check(lightop_status status) {
    if (status != LIGHTOP_OK) throw Refusal(status, lightop_last_error());
  }

  const OpSpec& op_;
  lightop_tensor inputs_[kMaxArguments], outputs_[kMaxArguments];
  lightop_attr attrs_[kMaxArguments];
  const lightop_tensor* input_list_[kMaxArguments];
  lightop_tensor* output_list_[kMaxArguments];
  const lightop_attr* attr_list_[kMaxArguments];
  lightop_call call_;
};

// Translates between a framework's dtypes and the core's. `dtypes` is in the order of lightop.h, with
// the framework's undefined dtype at LIGHTOP_NONE and in place of each that it lacks.
template <class FrameworkDtype>
struct DtypeTable {
  static constexpr int32_t kCount = LIGHTOP_FLOAT8_E5M2 + 1;
  FrameworkDtype dtypes[kCount];

  int32_t to_core(FrameworkDtype dtype) const {
    const int32_t code = std::find(dtypes, dtypes + kCount, dtype) - dtypes;
    return code == kCount ? LIGHTOP_OTHER_DTYPE : code;
  }
  FrameworkDtype from_core(int32_t dtype) const { return dtypes[dtype >= 0 && dtype < kCount ? dtype : LIGHTOP_NONE]; }
};

}  // namespace lightop
