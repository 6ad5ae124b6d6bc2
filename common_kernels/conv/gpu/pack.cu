// Packs a convolution's weight on the GPU, with a thread for each packed element.
#include "conv/gpu/problem.cuh"
#include "generated/conv_pack_args.h"
#include "gpu/launch.cuh"
#include "permute/gpu/tile_plan.h"
#include "runtime/axis_order.h"
#include "runtime/divisor.h"

namespace lightop::conv::gpu {
namespace {

constexpr int kThreads = 256;

// The target is dense [panels, kernel_h, kernel_w, depth, lanes].
struct Packing {
  Filter source;
  Vector target;
  int64_t count, out_channels;
  Divisor kernel_h, kernel_w, depth, lanes;
};

__global__ void __launch_bounds__(kThreads) pack_filter(const __grid_constant__ Packing p) {
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.count; i += int64_t{gridDim.x} * kThreads) {
    const Divisor::Result lane = p.lanes.divide(i), input = p.depth.divide(lane.quotient);
    const Divisor::Result column = p.kernel_w.divide(input.quotient), row = p.kernel_h.divide(column.quotient);
    const int64_t channel = row.quotient * p.lanes + lane.remainder;
    RawChunk<1> raw{};
    if (channel < p.out_channels) {
      const int64_t offset = p.source.offset(channel, row.remainder, column.remainder, input.remainder);
      raw = load_whole<1>(p.source.data + offset * float_bytes(p.source.dtype), p.source.dtype);
    }
    p.target.set(i, unpack(raw, p.source.dtype)[0]);
  }
}

void enqueue_packing(const Packing& p, const Launch& launch) {
  enqueue<pack_filter>(striding_grid(p.count, kThreads, launch), launch, p);
}

void enqueue_channels_last(const Tensor& weight, char* target, Launch& launch) {
  constexpr int64_t kOrder = 0x1320;  // see runtime/axis_order.h
  lightop_tensor rows{sizeof rows, target, weight.dtype(), 4, {}, {}};
  for (int place = 0; place < rows.rank; ++place) rows.shape[place] = weight.size(axis_at(kOrder, place));
  permute::gpu::permute({weight, Tensor(&rows), kOrder}, launch);
}

}  // namespace

bool has_filter_rows(const Filter& filter, const ConvShape& shape) {
  const int64_t depth = shape.group_in_channels();
  return filter.lanes == 1 && filter.channel_stride == 1 && (shape.kernel_w == 1 || filter.column_stride == depth) &&
         (shape.kernel_h == 1 || filter.row_stride == shape.kernel_w * depth) &&
         filter.panel_stride == shape.taps() * depth;
}

const char* filter_rows(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  const Filter filter(args);
  if (has_filter_rows(filter, shape)) return filter.data;
  const int64_t count = shape.out_channels * shape.taps() * shape.group_in_channels();
  Vector rows{Tensor()};
  rows.data = launch.take<char>(count * float_bytes(filter.dtype)), rows.stride = 1, rows.dtype = filter.dtype;
  if (launch.sizing()) return nullptr;
  if (args.weight) {
    enqueue_channels_last(args.weight, rows.data, launch);
    return rows.data;
  }
  enqueue_packing({filter, rows, count, shape.out_channels, Divisor(shape.kernel_h), Divisor(shape.kernel_w),
                   Divisor(shape.group_in_channels()), Divisor(1)},
                  launch);
  return rows.data;
}

void conv_pack(const ConvPackArgs& args, Launch& launch) {
  const Tensor& packed = args.packed;
  if (launch.sizing() || packed.elements() == 0) return;
  const View flat = View(packed).flattened();
  enqueue_packing({Filter(args.weight), Vector(flat.tensor()), packed.elements(), args.weight.size(0),
                   Divisor(packed.size(1)), Divisor(packed.size(2)), Divisor(packed.size(3)), Divisor(packed.size(4))},
                  launch);
}

}  // namespace lightop::conv::gpu
