#include "rope/problem.h"

#include "runtime/error.h"

namespace lightop::rope {
namespace {

// Zero for an axis that broadcasts.
int64_t stride_in_bytes(const Tensor& tensor, int axis) {
  const bool moves = tensor.elements() > 0 && axis >= -tensor.rank() && tensor.size(axis) > 1;
  return moves ? tensor.stride(axis) * float_bytes(tensor.dtype()) : 0;
}

}  // namespace

void Problem::add_side(Side& side, const Tensor& source, const Tensor& target, const Tensor& saved,
                       const Tensor& weight, const Tensor& grad_weight) {
  if (!target && !grad_weight) return;
  depth = source.width();
  side = {0, as_heads(source), as_heads(target), as_heads(saved), weight, grad_weight};
  if (source.elements() == 0) return;
  if (is_backward && normalises && !saved) fail(LIGHTOP_INVALID_VALUE, "the gradients of k and k_weight need k");
  samples = source.size(sample_axis_), positions = source.size(position_axis());
  side.heads = source.size(head_axis_);
}

Heads Problem::as_heads(const Tensor& tensor) const {
  if (!tensor) return {};
  return {tensor.data(),
          stride_in_bytes(tensor, sample_axis_),
          stride_in_bytes(tensor, position_axis()),
          stride_in_bytes(tensor, head_axis_),
          stride_in_bytes(tensor, -1),
          tensor.dtype()};
}

Heads Problem::as_table(const Tensor& tensor) {
  return {tensor.data(), stride_in_bytes(tensor, -3), stride_in_bytes(tensor, -2), 0, stride_in_bytes(tensor, -1),
          tensor.dtype()};
}

}  // namespace lightop::rope
