// The convolution of conv/problem.h as it is written, with a thread for each element of the result. It takes what no
// fast kernel does, and is what tuning checks them against.
#include "conv/gpu/problem.cuh"
#include "gpu/launch.cuh"

namespace lightop::conv::gpu {
namespace {

constexpr int kThreads = 256;

struct Problem {
  ConvShape shape;
  Image x, residual, y;
  Filter filter;
  Vector bias;
  Act act;
  float act_param, out_scale, out_shift;
};

LIGHTOP_DEVICE float element(const char* data, Dtype dtype, int64_t offset) {
  return unpack(load_whole<1>(data + offset * float_bytes(dtype), dtype), dtype)[0];
}

__global__ void __launch_bounds__(kThreads) convolve_directly(const __grid_constant__ Problem p) {
  const ConvShape& s = p.shape;
  const int64_t count = s.out_pixels() * s.out_channels, depth = s.group_in_channels();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += int64_t{gridDim.x} * kThreads) {
    const int64_t channel = i % s.out_channels, pixel = i / s.out_channels;
    const int64_t column = pixel % s.out_width, row = pixel / s.out_width % s.out_height,
                  sample = pixel / s.out_width / s.out_height;
    const int64_t first_input = channel / s.group_out_channels() * depth,
                  first_weight = p.filter.offset(channel, 0, 0, 0);
    float sum = 0;
    for (int64_t ky = 0; ky < s.kernel_h; ++ky) {
      for (int64_t kx = 0; kx < s.kernel_w; ++kx) {
        const int64_t y = row * s.stride_h - s.pad_top + ky * s.dilation_h,
                      x = column * s.stride_w - s.pad_left + kx * s.dilation_w;
        const bool inside = y >= 0 && y < s.height && x >= 0 && x < s.width;
        const int64_t weights = first_weight + ky * p.filter.row_stride + kx * p.filter.column_stride;
        float tap_sum = 0;
        for (int64_t k = 0; k < depth; ++k) {
          const float input = inside ? element(p.x.data, p.x.dtype, p.x.offset(sample, y, x, first_input + k)) : 0;
          tap_sum += input * element(p.filter.data, p.filter.dtype, weights + k * p.filter.channel_stride);
        }
        sum += tap_sum;
      }
    }
    sum += p.bias.value(p.bias.load_one(channel));
    if (p.residual) sum += element(p.residual.data, p.residual.dtype, p.residual.offset(sample, row, column, channel));
    const Chunk<1> unscaled = activated(EveryAct{}, p.act, Chunk<1>{sum}, p.act_param).value;
    const Chunk<1> result{unscaled[0] * p.out_scale + p.out_shift};
    store_whole(p.y.data + p.y.offset(sample, row, column, channel) * float_bytes(p.y.dtype), p.y.dtype,
                pack(result, p.y.dtype));
  }
}

}  // namespace

void conv_baseline(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  if (launch.sizing()) return;
  const Problem p{shape,
                  Image(args, args.x),
                  Image(args, args.residual),
                  Image(args, args.y),
                  Filter(args),
                  Vector(args.bias),
                  args.act,
                  args.act_param,
                  args.out_scale,
                  args.out_shift};
  enqueue<convolve_directly>(striding_grid(shape.out_pixels() * shape.out_channels, kThreads, launch), launch, p);
}

}  // namespace lightop::conv::gpu
