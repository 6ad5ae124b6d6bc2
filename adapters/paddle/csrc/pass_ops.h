// What the ops that only the passes add have in common. They take float32 tensors on the CPU, and have no gradient.
//
// Saved optimised models hold these ops, so their arguments must not change.
#pragma once

#include "recycled_memory.h"
#include "tensors.h"

namespace lightop::pass_ops {

using Kernel = paddle::CustomOpKernelContext;
using Ints = std::vector<int64_t>;

constexpr int64_t kElementsWorthThreads = 1 << 14;

inline void require(bool condition, const char* what) {
  if (!condition) PADDLE_THROW(common::errors::InvalidArgument("lightop: %s", what));
}

// A dense tensor.
struct Floats {
  explicit Floats(const paddle::Tensor& given) : tensor(in_plain_layout(given)), shape(tensor.shape()) {
    require(tensor.is_cpu() && tensor.dtype() == DataType::FLOAT32,
            "a tensor must be float32 and on the CPU, for which this model was optimised");
    if (!tensor.is_contiguous()) tensor = tensor.contiguous();
    data = tensor.numel() > 0 ? tensor.data<float>() : nullptr;
  }
  explicit Floats(const Ints& shape) : Floats(RecycledMemory::empty(shape, DataType::FLOAT32)) {}

  paddle::Tensor tensor;
  Ints shape;
  float* data;  // null if it is empty
};

inline Ints with_ones_in_front(Ints shape, size_t rank) {
  if (shape.size() < rank) shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

inline Ints broadcast(const Ints& a, const Ints& b) {
  Ints shape = with_ones_in_front(a, b.size());
  const Ints other = with_ones_in_front(b, a.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) shape[axis] = other[axis];
    if (other[axis] == 1 || other[axis] == shape[axis]) continue;
    PADDLE_THROW(common::errors::InvalidArgument("lightop: the shapes [%s] and [%s] do not broadcast",
                                                 common::make_ddim(a), common::make_ddim(b)));
  }
  return shape;
}

// Registers the custom op lightop_<name>. The pass gives its result a type, and the kernel its extents.
inline void register_op(const std::string& name, std::vector<std::string> inputs, std::vector<std::string> attrs,
                        paddle::KernelFunc run) {
  paddle::OpMetaInfoBuilder("lightop_" + name, 0)
      .Inputs(std::move(inputs))
      .Outputs({"y"})
      .Attrs(std::move(attrs))
      .SetKernelFn(run)
      .SetInferShapeFn([](auto&, auto&, auto&) { return std::vector<Ints>{{-1, -1, -1, -1}}; })
      .SetInferDtypeFn([](auto&, auto&, auto&) { return std::vector{DataType::FLOAT32}; });
}

// `operation` is the name of one of Paddle's: add, subtract, multiply, divide or prelu.
paddle::Tensor arithmetic(const std::string& operation, const Floats& a, const Floats& b);

}  // namespace lightop::pass_ops
