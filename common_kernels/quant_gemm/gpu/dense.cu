// The dense int8 GEMM: the product with one expert, on the caller's own operands where their strides allow.
#include "generated/dense_gemm_args.h"
#include "quant_gemm/gpu/runs.cuh"
#include "quant_gemm/gpu/tiling.h"
#include "runtime/divisor.h"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kCopyThreads = 256;

// An operand as rows along the depth.
struct Operand {
  Operand(const Tensor& tensor, int depth_axis)
      : data(tensor.data()),
        rows(tensor.size(1 - depth_axis)),
        depth(tensor.size(depth_axis)),
        pitch(rows > 1 ? tensor.stride(1 - depth_axis) : round_up(depth, kRunLength)),
        stride(depth > 1 ? tensor.stride(depth_axis) : 1) {}

  bool suits_tensor_cores() const { return stride == 1 && pitch >= depth && pitch % kRunLength == 0; }

  const char* data;
  int64_t rows, depth, pitch, stride;
};

// An operand's way into the workspace, if it needs one. Neighbouring threads take whichever of runs and rows are nearer
// in the source.
struct Copy {
  Copy(const Operand& operand, Launch& launch) : source(operand) {
    if (operand.suits_tensor_cores() || operand.depth == 0) return;
    const int64_t row_runs = ceil_div(operand.depth, kRunLength);
    pitch = row_runs * kRunLength, runs = row_runs * operand.rows;
    target = launch.take<char>(operand.rows, pitch);
    down_columns = std::abs(operand.pitch) < std::abs(operand.stride);
    nearer = Divisor(down_columns ? operand.rows : row_runs);
  }

  ByteRows result() const { return runs > 0 ? ByteRows{target, pitch} : ByteRows{source.data, source.pitch}; }

  LIGHTOP_DEVICE void move_run(int64_t index) const {
    const auto [far, near] = nearer.divide(index);
    const int64_t row = down_columns ? near : far, first = (down_columns ? far : near) * kRunLength;
    const char* const start = source.data + row * source.pitch + first * source.stride;
    store_words<4>(target + row * pitch + first, load_byte_run(start, source.depth - first, source.stride).words);
  }

  Operand source;
  char* target = nullptr;
  int64_t pitch = 0, runs = 0;
  bool down_columns = false;
  Divisor nearer{1};
};

// One launch takes both, since launching costs as much as copying a small one.
__global__ void __launch_bounds__(kCopyThreads)
    copy_operands(const __grid_constant__ Copy a, const __grid_constant__ Copy b) {
  for (int64_t i = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x; i < a.runs + b.runs;
       i += int64_t{gridDim.x} * kCopyThreads) {
    i < a.runs ? a.move_run(i) : b.move_run(i - a.runs);
  }
}

Vector scales_along(int axis, const Tensor& scales, const Tensor& y) {
  const View view = View(scales).broadcast_to(y);
  return {scales.data(), view.tensor().stride(axis), scales.dtype()};
}

}  // namespace

void dense_gemm(const DenseGemmArgs& args, Launch& launch) {
  if (args.y.elements() == 0) return;
  const Operand a(args.a, 1), b(args.b, 0);
  require_product_extents({a.rows, b.rows, a.depth});
  const Copy a_copy(a, launch), b_copy(b, launch);
  if (launch.sizing()) return;
  if (const int64_t runs = a_copy.runs + b_copy.runs; runs > 0)
    enqueue<copy_operands>(striding_grid(runs, kCopyThreads, launch), launch, a_copy, b_copy);
  Product p{};
  p.form = Form::kW8A8;
  p.rows = a_copy.result(), p.weights = b_copy.result();
  p.row_count = a.rows, p.channels = p.expert_channels = p.weight_rows = b.rows;
  p.row_bytes = a.depth, p.steps = ceil_div(a.depth, kStepDepth);
  p.row_scales = scales_along(0, args.scale_a, args.y), p.channel_scales = scales_along(1, args.scale_b, args.y);
  p.bias = Vector(args.bias), p.y = dense_matrix(args.y);
  enqueue_dense_product(p, launch);
}

}  // namespace lightop::quant_gemm::gpu
