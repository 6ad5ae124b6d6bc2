#include <utility>

#include "conv/cpu/elements.h"
#include "conv/cpu/operands.h"
#include "simd/dense.h"

namespace lightop::conv::LIGHTOP_ISA {
namespace {

using Quad = float __attribute__((vector_size(16)));

// The orders in which one output channel's weights may follow one another in memory.
enum class Order { kTapsInnermost, kChannelsInnermost, kOther };

Order order_of(const Filter& filter, const ConvShape& shape) {
  auto has_strides = [&](int64_t column, int64_t channel) {
    return (shape.kernel_w == 1 || filter.column_stride == column) &&
           (shape.kernel_h == 1 || filter.row_stride == column * shape.kernel_w) &&
           (shape.group_in_channels() == 1 || filter.channel_stride == channel);
  };
  if (filter.dtype != LIGHTOP_FLOAT32) return Order::kOther;
  if (has_strides(shape.group_in_channels(), 1)) return Order::kChannelsInnermost;
  return has_strides(1, shape.taps()) ? Order::kTapsInnermost : Order::kOther;
}

void gather_panel(const Filter& filter, const ConvShape& shape, int64_t first, int64_t count, float* panel) {
  for (int64_t lane = 0; lane < kPanelLanes; ++lane) {
    float* target = panel + lane;
    for (int64_t tap = 0; tap < shape.taps(); ++tap) {
      const int64_t source = filter.offset(first + lane, tap / shape.kernel_w, tap % shape.kernel_w, 0);
      for (int64_t i = 0; i < shape.group_in_channels(); ++i, target += kPanelLanes) {
        *target = lane < count ? load_element(filter.data, filter.dtype, source + i * filter.channel_stride) : 0;
      }
    }
  }
}

// Transposes 4 x 4 blocks. Spare lanes repeat the last channel: their sums are never stored.
void transpose_panel(const Filter& filter, const ConvShape& shape, Order order, int64_t first, int64_t count,
                     float* panel) {
  const float* lanes[kPanelLanes];
  for (int64_t lane = 0; lane < kPanelLanes; ++lane) {
    lanes[lane] =
        reinterpret_cast<const float*>(filter.data) + filter.offset(first + std::min(lane, count - 1), 0, 0, 0);
  }
  const int64_t channels = shape.group_in_channels(), depth = shape.taps() * channels;
  const int64_t step = order == Order::kTapsInnermost ? channels : 1;
  auto next_target = [&, position = int64_t{0}]() mutable {
    float* target = panel + position * kPanelLanes;
    position += step;
    if (position >= depth) position -= depth - 1;
    return target;
  };
  int64_t at = 0;
  for (; at + 4 <= depth; at += 4) {
    float* const targets[4] = {next_target(), next_target(), next_target(), next_target()};
    for (int64_t lane = 0; lane < kPanelLanes; lane += 4) {
      Quad q[4];
      for (int i = 0; i < 4; ++i) q[i] = WholeStep{at}.load<Quad>(lanes[lane + i]);
      const Quad low01{q[0][0], q[1][0], q[0][1], q[1][1]}, high01{q[0][2], q[1][2], q[0][3], q[1][3]};
      const Quad low23{q[2][0], q[3][0], q[2][1], q[3][1]}, high23{q[2][2], q[3][2], q[2][3], q[3][3]};
      WholeStep{lane}.store(targets[0], Quad{low01[0], low01[1], low23[0], low23[1]});
      WholeStep{lane}.store(targets[1], Quad{low01[2], low01[3], low23[2], low23[3]});
      WholeStep{lane}.store(targets[2], Quad{high01[0], high01[1], high23[0], high23[1]});
      WholeStep{lane}.store(targets[3], Quad{high01[2], high01[3], high23[2], high23[3]});
    }
  }
  for (; at < depth; ++at) {
    float* target = next_target();
    for (int64_t lane = 0; lane < kPanelLanes; ++lane) target[lane] = lanes[lane][at];
  }
}

}  // namespace

const float* weight_panels(const ConvArgs& args, const ConvShape& shape, int64_t groups, Launch& launch) {
  const Filter filter(args);
  const int64_t channels = shape.out_channels / groups, panels = ceil_div(channels, kPanelLanes);
  if (filter.lanes == kPanelLanes && filter.dtype == LIGHTOP_FLOAT32 && args.packed.is_dense() &&
      (groups == 1 || channels % kPanelLanes == 0)) {
    return args.packed.data<float>();
  }
  const int64_t panel_size = shape.taps() * shape.group_in_channels() * kPanelLanes;
  float* copy = launch.take<float>(groups, panels, panel_size);
  if (launch.sizing()) return copy;
  const Order order = order_of(filter, shape);
  for_each_in_parallel(groups * panels, panel_size, launch, [&](int64_t panel) {
    const int64_t within = panel % panels * kPanelLanes, first = panel / panels * channels + within;
    const int64_t count = std::min(kPanelLanes, channels - within);
    if (order == Order::kOther) {
      gather_panel(filter, shape, first, count, copy + panel * panel_size);
    } else {
      transpose_panel(filter, shape, order, first, count, copy + panel * panel_size);
    }
  });
  return copy;
}

const float* dense_nhwc(const ConvArgs& args, const Tensor& tensor, Launch& launch) {
  if (!tensor) return nullptr;
  const View view = as_nhwc(args, tensor);
  return Dense(view.tensor(), launch).read(0, 0, nullptr);
}

PaddedImage::PaddedImage(const ConvArgs& args, const ConvShape& shape, Launch& launch)
    : data(dense_nhwc(args, args.x, launch)), height(shape.height), width(shape.width) {
  if (!needs_copy(shape)) return;
  height = shape.rows_reached(), width = shape.columns_reached();
  float* copy = launch.take<float>(shape.batch, height, width, shape.in_channels);
  const int64_t channels = shape.in_channels, row_size = width * channels;
  const float* source = std::exchange(data, copy);
  if (launch.sizing()) return;
  const int64_t before = std::min(shape.pad_left, width) * channels;
  const int64_t inside = std::min(shape.width * channels, row_size - before);
  for_each_in_parallel(shape.batch * height, row_size, launch, [&](int64_t line) {
    const int64_t sample = line / height, row = line % height - shape.pad_top;
    float* target = copy + line * row_size;
    float* const end = target + row_size;
    if (row >= 0 && row < shape.height) {
      target = std::fill_n(target, before, 0.f);
      target = std::copy_n(source + (sample * shape.height + row) * shape.width * channels, inside, target);
    }
    std::fill(target, end, 0.f);
  });
}

}  // namespace lightop::conv::LIGHTOP_ISA
