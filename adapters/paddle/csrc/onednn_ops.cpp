// The ops behind which oneDNN's kernels run: matrix products, convolutions and activations. Each takes and gives plain
// tensors, so the rest of the program cannot tell.
#include "onednn.h"

namespace lightop::onednn {
namespace {

using pass_ops::Floats;
using pass_ops::Kernel;
using pass_ops::require;

paddle::Tensor zeros(const Floats& y) {
  std::fill_n(y.data, y.tensor.numel(), 0.0f);
  return y.tensor;
}

// Both operands have at least two axes.
void matmul(Kernel* kernel) {
  const Handle cpu = engine();
  const Floats a(kernel->InputAt(0)), b(kernel->InputAt(1));
  const bool transposes_a = kernel->AttrAt<bool>(0), transposes_b = kernel->AttrAt<bool>(1);
  require(a.shape.size() >= 2 && b.shape.size() >= 2, "a matmul's operand has fewer axes than the model says");
  const size_t rank = std::max(a.shape.size(), b.shape.size()), row = rank - 2, column = rank - 1;
  View left(a.data, pass_ops::with_ones_in_front(a.shape, rank));
  View right(b.data, pass_ops::with_ones_in_front(b.shape, rank));
  if (transposes_a) left.swap_axes(row, column);
  if (transposes_b) right.swap_axes(row, column);
  const int64_t depth = left.shape[column], columns = right.shape[column];
  require(depth == right.shape[row], "a matmul's first operand must have as many columns as its second has rows");
  Ints shape = pass_ops::broadcast({left.shape.begin(), left.shape.end() - 2},  //
                                   {right.shape.begin(), right.shape.end() - 2});
  shape.insert(shape.end(), {left.shape[row], columns});
  const Floats y(shape);
  if (!y.data || depth == 0) return kernel->ValidateAndAssignOutputs({zeros(y)});
  if (b.shape.size() == 2 && !transposes_a) {
    // On a weight that is not packed this is up to twice as fast as the primitive, and compiles nothing for a new
    // shape.
    check(dnnl_sgemm('N', transposes_b ? 'T' : 'N', y.tensor.numel() / columns, columns, depth, 1, a.data, depth,
                     b.data, b.shape[1], 0, y.data, columns));
  } else {
    const View result(y.data, shape);
    run(plan(dnnl_matmul_primitive_desc_create, cpu, left.layout().get(), right.layout().get(), Handle(),
             result.layout().get()),
        {{kSource, left}, {kWeights, right}, {kResult, result}});
  }
  kernel->ValidateAndAssignOutputs({y.tensor});
}

View channels_first(const Floats& image, bool channels_last) {
  View view(image.data, image.shape);
  for (size_t axis = image.shape.size() - 1; channels_last && axis > 1; --axis) view.swap_axes(axis, axis - 1);
  return view;
}

// In two or three dimensions. `pads` has the padding before and after each axis in turn.
void convolution(Kernel* kernel) {
  const Handle cpu = engine();
  const Floats x(kernel->InputAt(0)), weight(kernel->InputAt(1));
  const auto &strides = kernel->AttrAt<std::vector<int>>(0), &dilations = kernel->AttrAt<std::vector<int>>(1);
  const auto& pads = kernel->AttrAt<std::vector<int>>(2);
  const int64_t groups = kernel->AttrAt<int>(3);
  const bool same = kernel->AttrAt<bool>(4), transposed = kernel->AttrAt<bool>(5);
  const bool channels_last = kernel->AttrAt<bool>(6), weight_is_constant = kernel->AttrAt<bool>(7);
  require(x.shape.size() == strides.size() + 2 && weight.shape.size() == x.shape.size(),
          "a convolution's input or weight has another number of axes than the model says");
  require(weight.data && weight.shape[0] % groups == 0, "a convolution's groups must divide its weight");

  Ints grouped = weight.shape;
  grouped[0] /= groups;
  grouped.insert(grouped.begin(), groups);
  View filters(weight.data, grouped);
  if (transposed) filters.swap_axes(1, 2);
  if (weight_is_constant) filters.constant_memory = static_cast<phi::DenseTensor&>(*weight.tensor.impl()).Holder();
  const View image = channels_first(x, channels_last);
  require(image.shape[1] == groups * filters.shape[2], "a convolution's input channels must match its weight's");

  Ints shape{image.shape[0]}, steps(strides.begin(), strides.end()), gaps, before, after;
  for (size_t axis = 0; axis < steps.size(); ++axis) {
    const int64_t size = image.shape[2 + axis], step = steps[axis];
    const int64_t span = (weight.shape[2 + axis] - 1) * dilations.at(axis) + 1;
    const int64_t padding =
        same ? std::max<int64_t>((size - 1) / step * step + span - size, 0) : pads.at(2 * axis) + pads.at(2 * axis + 1);
    gaps.push_back(dilations[axis] - 1);
    before.push_back(same ? padding / 2 : pads[2 * axis]);
    after.push_back(padding - before.back());
    shape.push_back(transposed ? (size - 1) * step + span - padding : (size + padding - span + step) / step);
    require(size > 0 && shape.back() > 0, "the image is too small for a convolution");
  }
  shape.insert(channels_last ? shape.end() : shape.begin() + 1, groups * filters.shape[1]);
  const Floats y(shape);
  if (!y.data) return kernel->ValidateAndAssignOutputs({y.tensor});
  const View result = channels_first(y, channels_last);
  run(plan(transposed ? dnnl_deconvolution_forward_primitive_desc_create
                      : dnnl_convolution_forward_primitive_desc_create,
           cpu, kInference, transposed ? kDirectDeconvolution : kDirectConvolution, image.any_layout().get(),
           filters.any_layout().get(), Handle(), result.any_layout().get(), steps.data(), gaps.data(), before.data(),
           after.data()),
      {{kSource, image}, {kWeights, filters}, {kResult, result}});
  kernel->ValidateAndAssignOutputs({y.tensor});
}

void activation(Kernel* kernel) {
  const Handle cpu = engine();
  const Floats x(kernel->InputAt(0)), y(x.shape);
  if (y.data) {
    const View from(x.data, {x.tensor.numel()}), to(y.data, from.shape);
    const Owned layout = from.layout();
    run(plan(dnnl_eltwise_forward_primitive_desc_create, cpu, kInference, kernel->AttrAt<int>(0), layout.get(),
             layout.get(), kernel->AttrAt<float>(1), kernel->AttrAt<float>(2)),
        {{kSource, from}, {kResult, to}});
  }
  kernel->ValidateAndAssignOutputs({y.tensor});
}

const bool registered = [] {
  pass_ops::register_op("onednn_matmul", {"a", "b"}, {"transpose_a: bool", "transpose_b: bool"}, matmul);
  pass_ops::register_op(
      "onednn_convolution", {"x", "weight"},
      {"strides: std::vector<int>", "dilations: std::vector<int>", "pads: std::vector<int>", "groups: int",
       "same: bool", "transposed: bool", "channels_last: bool", "weight_is_constant: bool"},
      convolution);
  pass_ops::register_op("onednn_activation", {"x"}, {"algorithm: int", "alpha: float", "beta: float"}, activation);
  return true;
}();

}  // namespace
}  // namespace lightop::onednn
