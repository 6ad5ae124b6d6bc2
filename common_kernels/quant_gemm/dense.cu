// The dense int8 GEMM: the product with one expert, on the caller's own operands where their strides allow.
#include "generated/dense_gemm_args.h"
#include "quant_gemm/runs.cuh"
#include "quant_gemm/tactics.h"

namespace lightop::gpu {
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

// Neighbouring threads take whichever of runs and rows are nearer in the source.
__global__ void __launch_bounds__(kCopyThreads) copy_operand(Operand source, char* target, bool down_columns) {
  const int64_t runs = ceil_div(source.depth, kRunLength), total = runs * source.rows;
  for (int64_t i = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x; i < total;
       i += int64_t{gridDim.x} * kCopyThreads) {
    const int64_t row = down_columns ? i % source.rows : i / runs;
    const int64_t first = (down_columns ? i / source.rows : i % runs) * kRunLength;
    const char* const start = source.data + row * source.pitch + first * source.stride;
    store_words<4>(target + row * runs * kRunLength + first,
                   load_byte_run(start, source.depth - first, source.stride).words);
  }
}

ByteRows in_place_or_copied(const Operand& operand, Launch& launch) {
  if (operand.suits_tensor_cores() || operand.depth == 0) return {operand.data, operand.pitch};
  const int64_t pitch = round_up(operand.depth, kRunLength);
  char* const copy = launch.take<char>(operand.rows, pitch);
  if (!launch.sizing()) {
    enqueue<copy_operand>(striding_grid(operand.rows * pitch / kRunLength, kCopyThreads, launch), launch, operand, copy,
                          std::abs(operand.pitch) < std::abs(operand.stride));
  }
  return {copy, pitch};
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
  Product p{};
  p.form = Form::kW8A8;
  p.rows = in_place_or_copied(a, launch), p.weights = in_place_or_copied(b, launch);
  if (launch.sizing()) return;
  p.row_count = a.rows, p.channels = p.expert_channels = p.weight_rows = b.rows;
  p.row_bytes = a.depth, p.steps = ceil_div(a.depth, kStepDepth);
  p.row_scales = scales_along(0, args.scale_a, args.y), p.channel_scales = scales_along(1, args.scale_b, args.y);
  p.bias = Vector(args.bias), p.y = dense_matrix(args.y);
  const Tiling tiling = choose_tiling({&p}, launch);
  p.bands = ceil_div(p.row_count, tiling.rows);
  enqueue_product(p, tiling, launch);
}

}  // namespace lightop::gpu
