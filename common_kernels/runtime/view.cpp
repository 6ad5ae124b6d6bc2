#include "runtime/view.h"

namespace lightop {

View::View(const Tensor& tensor) {
  if (!tensor) return;
  raw_.data = tensor.data();
  raw_.dtype = tensor.dtype();
  raw_.rank = tensor.rank();
  std::copy_n(tensor.shape(), raw_.rank, raw_.shape);
  std::copy_n(tensor.strides(), raw_.rank, raw_.strides);
}

View View::with_axis_last(int axis) const {
  View view = *this;
  if (axis >= raw_.rank) return view;
  for (int64_t* values : {view.raw_.shape, view.raw_.strides}) {
    std::rotate(values + axis, values + axis + 1, values + raw_.rank);
  }
  return view;
}

View View::broadcast_to(const Tensor& whole) const {
  View view = *this;
  view.raw_.rank = whole.rank();
  for (int axis = 0; axis < whole.rank(); ++axis) {
    const int own_axis = axis - (whole.rank() - raw_.rank);
    view.raw_.shape[axis] = whole.size(axis);
    view.raw_.strides[axis] = own_axis >= 0 && raw_.shape[own_axis] != 1 ? raw_.strides[own_axis] : 0;
  }
  return view;
}

View View::half(int which) const {
  View view = *this;
  if (raw_.rank == 0) return view;
  const int last = raw_.rank - 1;
  view.raw_.shape[last] /= 2;
  view.raw_.data = tensor().data() + which * view.raw_.shape[last] * raw_.strides[last] * dtype_bytes(raw_.dtype);
  return view;
}

View View::flattened() const {
  View view = *this;
  view.raw_.shape[0] = tensor() ? tensor().elements() : 0;
  view.raw_.strides[0] = view.raw_.rank = 1;
  return view;
}

}  // namespace lightop
