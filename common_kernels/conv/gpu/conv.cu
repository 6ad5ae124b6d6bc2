// Convolution on the GPU: finds the tactics that can run a problem.
#include "conv/gpu/problem.cuh"

namespace lightop::conv::gpu {
namespace {

char* dense_image(const ConvArgs& args, const Tensor& tensor, Launch& launch) {
  const View view = as_nhwc(args, tensor);
  const AsMatrix dense(view.tensor(), launch, AsMatrix::kDense);
  if (!launch.sizing()) dense.prepare(launch);
  return dense.matrix().data;
}

bool suits_dense_conv(const ConvArgs& args, const ConvShape& shape) {
  const View y = as_nhwc(args, args.y);
  const int64_t extents[] = {shape.batch * shape.height * shape.width,
                             shape.out_pixels(),
                             shape.taps() * shape.in_channels,
                             shape.out_channels,
                             shape.rows_reached(),
                             shape.columns_reached()};
  return args.x.elements() > 0 && y.tensor().is_dense() && args.y.dtype() == args.x.dtype() &&
         *std::max_element(std::begin(extents), std::end(extents)) <= kMostConvExtent;
}

// Up to 16. A workspace is sized for aligned tensors, since the baseline needs none.
int shared_alignment(const ConvArgs& args, const Launch& launch) {
  uintptr_t bits = 16;
  for (const Tensor& tensor : {args.x, args.residual, args.y}) {
    const View view = as_nhwc(args, tensor);
    if (tensor && !launch.sizing() && view.tensor().is_dense()) bits |= reinterpret_cast<uintptr_t>(tensor.data());
  }
  return bits & -bits;
}

}  // namespace

DenseConv::DenseConv(const ConvArgs& args, const ConvShape& shape, Launch& launch)
    : x(dense_image(args, args.x, launch)),
      residual(dense_image(args, args.residual, launch)),
      y(args.y.data()),
      bias(args.bias),
      act(args.act),
      act_param(args.act_param),
      height(shape.height),
      width(shape.width),
      in_channels(shape.in_channels),
      out_height(shape.out_height),
      out_width(shape.out_width),
      out_channels(shape.out_channels),
      pad_top(shape.pad_top),
      pad_left(shape.pad_left) {}

void conv(const ConvArgs& args, Launch& launch) {
  const ConvShape shape(args);
  if (shape.is_empty()) return;
  std::vector<Tactic> tactics;
  if (suits_dense_conv(args, shape) && !scales_result(args)) {
    const int alignment = shared_alignment(args, launch);
    if (shape.is_depthwise()) add_depthwise_tactics(args, shape, alignment, tactics);
    if (shape.groups == 1 && alignment == 16) add_dense_tactics(args, shape, launch, tactics);
  }
  tactics.push_back({"baseline", conv_baseline});
  run_tactic(args, shape, launch, tactics);
}

}  // namespace lightop::conv::gpu
