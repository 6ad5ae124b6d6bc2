// Arithmetic on two tensors that broadcast.
//
// Axes that both operands walk alike are merged. A task is a tile of the last two that remain, and its inner loop is
// one of three: both operands advance, or either stands still.
#include "pass_ops.h"

namespace lightop::pass_ops {
namespace {

struct SharedAxis {
  int64_t extent = 1, a_step = 0, b_step = 0;
};

// The innermost first, and at least two.
std::vector<SharedAxis> merged_axes(const Ints& shape, const Ints& a, const Ints& b) {
  std::vector<SharedAxis> axes;
  int64_t a_step = 1, b_step = 1;
  for (size_t i = shape.size(); i-- > 0; a_step *= a[i], b_step *= b[i]) {
    if (shape[i] == 1) continue;
    const SharedAxis axis{shape[i], a[i] == 1 ? 0 : a_step, b[i] == 1 ? 0 : b_step};
    if (!axes.empty() && !axes.back().a_step == !axis.a_step && !axes.back().b_step == !axis.b_step) {
      axes.back().extent *= axis.extent;
    } else {
      axes.push_back(axis);
    }
  }
  axes.resize(std::max<size_t>(axes.size(), 2));
  return axes;
}

template <bool kAAdvances, bool kBAdvances, class Operation>
void apply_to_run(const float* __restrict a, const float* __restrict b, float* __restrict y, int64_t count,
                  Operation operation) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = operation(a[kAAdvances ? i : 0], b[kBAdvances ? i : 0]);
}

template <class Operation>
paddle::Tensor apply(const Floats& a, const Floats& b, Operation operation) {
  constexpr int64_t kTileElements = 1 << 12;
  const Floats y(broadcast(a.shape, b.shape));
  if (!y.data) return y.tensor;
  const size_t rank = y.shape.size();
  const auto axes = merged_axes(y.shape, with_ones_in_front(a.shape, rank), with_ones_in_front(b.shape, rank));
  const SharedAxis columns = axes[0], rows = axes[1];
  const int64_t width = std::min(columns.extent, kTileElements), height = kTileElements / width;
  const int64_t across = (columns.extent + width - 1) / width, down = (rows.extent + height - 1) / height;
  const int64_t elements = y.tensor.numel(), planes = elements / (rows.extent * columns.extent);
#pragma omp parallel for schedule(static) if (elements >= kElementsWorthThreads)
  for (int64_t tile = 0; tile < planes * down * across; ++tile) {
    const int64_t plane = tile / (down * across), top = tile / across % down * height, left = tile % across * width;
    const float *a_plane = a.data + left * columns.a_step, *b_plane = b.data + left * columns.b_step;
    int64_t rest = plane;
    for (auto axis = axes.begin() + 2; axis != axes.end(); rest /= axis->extent, ++axis) {
      a_plane += rest % axis->extent * axis->a_step;
      b_plane += rest % axis->extent * axis->b_step;
    }
    const int64_t count = std::min(width, columns.extent - left);
    for (int64_t row = top; row < std::min(top + height, rows.extent); ++row) {
      const float *a_run = a_plane + row * rows.a_step, *b_run = b_plane + row * rows.b_step;
      float* y_run = y.data + (plane * rows.extent + row) * columns.extent + left;
      if (columns.b_step == 0) {
        apply_to_run<true, false>(a_run, b_run, y_run, count, operation);
      } else if (columns.a_step == 0) {
        apply_to_run<false, true>(a_run, b_run, y_run, count, operation);
      } else {
        apply_to_run<true, true>(a_run, b_run, y_run, count, operation);
      }
    }
  }
  return y.tensor;
}

// The second input stacks the scales and the shifts.
void scale_shift(Kernel* kernel) {
  const Floats x(kernel->InputAt(0));
  Floats scales(kernel->InputAt(1));
  require(scales.data && scales.shape.at(0) == 2, "each scale must have a shift");
  scales.shape.erase(scales.shape.begin());
  const int64_t to_shift = scales.tensor.numel() / 2;
  const float floor = kernel->AttrAt<bool>(0) ? 0 : -INFINITY;
  kernel->ValidateAndAssignOutputs({apply(x, scales, [=](float value, const float& scale) {
    const float y = value * scale + (&scale)[to_shift];
    return y < floor ? floor : y;
  })});
}

const bool registered_arithmetic = [] {
  register_op("scale_shift", {"x", "scales_and_shifts"}, {"relu: bool"}, scale_shift);
  register_op("arithmetic", {"a", "b"}, {"operation: std::string"}, [](Kernel* kernel) {
    const Floats a(kernel->InputAt(0)), b(kernel->InputAt(1));
    kernel->ValidateAndAssignOutputs({arithmetic(kernel->AttrAt<std::string>(0), a, b)});
  });
  return true;
}();

}  // namespace

paddle::Tensor arithmetic(const std::string& operation, const Floats& a, const Floats& b) {
  if (operation == "add") return apply(a, b, std::plus<float>());
  if (operation == "subtract") return apply(a, b, std::minus<float>());
  if (operation == "multiply") return apply(a, b, std::multiplies<float>());
  if (operation == "divide") return apply(a, b, std::divides<float>());
  require(operation == "prelu", kNeedsNewerLightop);
  // A product inside the choice would keep it a branch.
  return apply(a, b, [](float x, float slope) { return (x < 0 ? 0 : x) + slope * (x < 0 ? x : 0); });
}

}  // namespace lightop::pass_ops
