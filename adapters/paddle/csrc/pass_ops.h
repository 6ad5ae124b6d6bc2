// What the ops that only the passes add have in common. They take float32 tensors on the CPU, and have no gradient.
//
// Saved optimised models hold these ops, so their arguments must not change.
#pragma once

#include <optional>

#include "recycled_memory.h"
#include "tensors.h"

namespace lightop::pass_ops {

using Kernel = paddle::CustomOpKernelContext;
using Ints = std::vector<int64_t>;

constexpr int64_t kElementsWorthThreads = 1 << 14;
constexpr char kNeedsNewerLightop[] = "this optimised model needs a newer lightop";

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

inline std::optional<Floats> optional_floats(Kernel* kernel, int index) {
  const auto given = kernel->OptionalInputAt(index);
  return given ? std::optional(Floats(*given)) : std::nullopt;
}

inline Ints integers_in(const paddle::Tensor& given) {
  const paddle::Tensor plain = in_plain_layout(given);
  const paddle::Tensor wide = plain.dtype() == DataType::INT64 ? plain : plain.cast(DataType::INT64);
  return {wide.data<int64_t>(), wide.data<int64_t>() + wide.numel()};
}

// The same memory, which must be dense.
inline paddle::Tensor reshaped(const paddle::Tensor& tensor, const Ints& shape) {
  auto view = std::make_shared<phi::DenseTensor>(static_cast<const phi::DenseTensor&>(*tensor.impl()));
  view->Resize(common::make_ddim(shape));
  return paddle::Tensor(view);
}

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

struct Image : Floats {
  explicit Image(const paddle::Tensor& given) : Floats(given) {
    require(shape.size() == 4, "an image must have 4 axes");
    samples = shape[0], height = shape[1], width = shape[2], channels = shape[3];
  }
  Image(int64_t samples, int64_t height, int64_t width, int64_t channels)
      : Image(Floats(Ints{samples, height, width, channels}).tensor) {}

  float* pixel(int64_t sample, int64_t row, int64_t column) const {
    return data + ((sample * height + row) * width + column) * channels;
  }

  int64_t samples, height, width, channels;
};

// Calls body(sample, row) for each row of `image`.
template <class Body>
void for_each_row(const Image& image, int64_t elements_moved, Body body) {
  if (!image.data) return;
#pragma omp parallel for schedule(static) if (elements_moved >= kElementsWorthThreads)
  for (int64_t row = 0; row < image.samples * image.height; ++row) body(row / image.height, row % image.height);
}

// Calls body(first, end) on each thread, with its part of `count` items.
template <class Body>
void for_each_share(int64_t count, bool is_worth_threads, Body body) {
#pragma omp parallel if (is_worth_threads)
  {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    body(count * thread / threads, count * (thread + 1) / threads);
  }
}

inline void copy_runs(const float* from, int64_t from_step, float* to, int64_t to_step, int64_t runs, int64_t length) {
  constexpr int64_t kLengthWorthACall = 8;
  if (length >= kLengthWorthACall) {
    for (int64_t run = 0; run < runs; ++run) std::copy_n(from + run * from_step, length, to + run * to_step);
    return;
  }
  for (int64_t i = 0; i < length; ++i) {
    for (int64_t run = 0; run < runs; ++run) to[run * to_step + i] = from[run * from_step + i];
  }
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
