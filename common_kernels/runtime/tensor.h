// A kernel's read-only handle on one of a call's tensors.
#pragma once

#include <algorithm>
#include <string>

#include "runtime/portable.h"

namespace lightop {

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(const lightop_tensor* view) : view_(view && view->dtype != LIGHTOP_NONE ? view : nullptr) {}

  explicit operator bool() const { return view_ != nullptr; }
  Dtype dtype() const { return view_ ? view_->dtype : LIGHTOP_NONE; }
  template <class T = char>
  T* data() const {
    return view_ ? static_cast<T*>(view_->data) : nullptr;
  }

  // The rest need a present tensor. A negative axis counts from the end.
  int rank() const { return view_->rank; }
  const int64_t* shape() const { return view_->shape; }
  const int64_t* strides() const { return view_->strides; }
  int64_t size(int axis) const { return view_->shape[axis < 0 ? axis + rank() : axis]; }
  int64_t stride(int axis) const { return view_->strides[axis < 0 ? axis + rank() : axis]; }
  bool has_known_shape() const {
    return rank() != LIGHTOP_UNKNOWN && std::count(shape(), shape() + rank(), LIGHTOP_UNKNOWN) == 0;
  }
  // Whether the elements follow one another in row-major order.
  bool is_dense() const;
  int64_t elements() const { return rows() * width(); }
  // The last extent. A scalar is one row of one element.
  int64_t width() const { return rank() == 0 ? 1 : size(-1); }
  // The product of all extents but the last.
  int64_t rows() const {
    int64_t product = 1;
    for (int axis = 0; axis + 1 < rank(); ++axis) product *= size(axis);
    return product;
  }

 private:
  const lightop_tensor* view_ = nullptr;
};

// These two take any number that a caller gave as a dtype.
bool is_named_dtype(int64_t dtype);
const char* dtype_name(int64_t dtype);
int dtype_bytes(Dtype dtype);
// "[2, ?, 8]", with a question mark for an unknown extent.
std::string shape_text(const int64_t* shape, int rank);

}  // namespace lightop
