// A caller's lightop_call, checked for form and with its attributes resolved.
#pragma once

#include <forward_list>

#include "runtime/op.h"
#include "runtime/tensor.h"

namespace lightop {

// Leaves room to turn any element count into bytes, of float32 copies too.
constexpr int64_t kMaxElements = int64_t{1} << 56;

class Call {
 public:
  explicit Call(const lightop_call* call);

  const Op& op() const { return op_; }
  Tensor input(size_t index) const { return Tensor(inputs_[index]); }
  Tensor output(size_t index) const { return Tensor(outputs_[index]); }
  lightop_tensor* output_view(size_t index) const { return index < raw_.num_outputs ? raw_.outputs[index] : nullptr; }
  const char* input_name(size_t index) const { return op_.inputs.begin()[index].name; }
  const char* output_name(size_t index) const { return op_.outputs.begin()[index]; }
  int64_t integer(size_t index) const { return integers_[index]; }
  float real(size_t index) const { return reals_[index]; }

  // Whether any output, or any input that is updated in place, has an element. It needs known shapes.
  bool writes_anything() const;

  // Inference may go ahead without these; a kernel may not.
  void require_known_inputs() const;
  void require_data() const;
  // Lets kernels multiply any stride by an index and an element's size. It needs known shapes.
  void bound_strides();

 private:
  void read_tensors();
  void resolve_attrs();
  void bound_strides(const lightop_tensor*& view, const char* name);

  const lightop_call& raw_;
  const Op& op_;
  const lightop_tensor *inputs_[kMaxArguments] = {}, *outputs_[kMaxArguments] = {};
  std::forward_list<lightop_tensor> amended_;
  int64_t integers_[kMaxArguments];
  float reals_[kMaxArguments];
};

// Fails unless `pointer` leads to a struct at least as large as the first release's.
void require_struct(const void* pointer, size_t size, const char* name);

}  // namespace lightop
