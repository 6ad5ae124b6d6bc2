// Other ways of looking at a tensor's memory. A view of an absent tensor is absent.
#pragma once

#include "runtime/tensor.h"

namespace lightop {

class View {
 public:
  explicit View(const Tensor& tensor);

  // It lasts as long as this view does.
  Tensor tensor() const& { return Tensor(&raw_); }
  Tensor tensor() const&& = delete;

  View with_axis_last(int axis) const;
  View broadcast_to(const Tensor& whole) const;
  // The first or second half of each row.
  View half(int which) const;
  // A dense tensor's elements along one axis.
  View flattened() const;

 private:
  lightop_tensor raw_{};
};

}  // namespace lightop
