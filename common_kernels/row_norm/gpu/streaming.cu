// Row norms on the GPU for rows that are too wide for registers, or misaligned. The formulas are those of
// resident_forward.cuh and resident_backward.cuh.
//
// Each direction takes three launches: warps measure segments of rows, warps merge each row's segments,
// and a second sweep writes the results. Splitting rows into segments fills the GPU even with one row.
#include "gpu/launch.cuh"
#include "gpu/row_chunk.cuh"
#include "row_norm/gpu/problem.cuh"
#include "runtime/divisor.h"

namespace lightop::row_norm::gpu {
namespace {

constexpr int kSize = RowChunk::kSize;
constexpr int kThreads = 256, kBlockWarps = kThreads / kWarpSize;
constexpr int kSegmentStrips = 4;
using Values = RowChunk::Values;

// A strip is what a warp moves at once: a chunk for each lane.
int64_t strip_count(int64_t width) { return ceil_div(RowChunk::count(width), kWarpSize); }
int64_t segment_count(int64_t width) { return ceil_div(strip_count(width), kSegmentStrips); }

// The scratch memory: a record for each segment, then two floats for each row.
struct Scratch {
  Scratch(float* memory, int64_t rows, int64_t width)
      : segments(segment_count(width)),
        segment_records(reinterpret_cast<Moments<float>*>(memory)),
        row_results(reinterpret_cast<float2*>(segment_records + rows * segments)) {}

  Divisor segments;
  Moments<float>* segment_records;
  float2* row_results;
};

LIGHTOP_DEVICE void drop_elements(const Masks& masks, const RowChunk& chunk, Values& values) {
  if (masks.drops_elements) chunk.drop(masks.dropout, masks.global, values);
}

LIGHTOP_DEVICE void drop_path(const Masks& masks, const RowChunk& chunk, Values& values) {
  if (masks.drops_samples) multiply(values, filled<kSize>(masks.row_multiplier(chunk.row, masks.dropout.seed())));
}

template <class Body>
LIGHTOP_DEVICE void for_each_warp_task(int64_t tasks, Body body) {
  const int64_t first = int64_t{blockIdx.x} * kBlockWarps + threadIdx.x / kWarpSize;
  for (int64_t task = first; task < tasks; task += int64_t{gridDim.x} * kBlockWarps) body(task);
}

template <class Body>
LIGHTOP_DEVICE void for_each_strip(int64_t segment, const Scratch& scratch, int64_t width, Body body) {
  const auto [row, index] = scratch.segments.divide(segment);
#pragma unroll 1
  for (int strip = 0; strip < kSegmentStrips; ++strip) {
    const RowChunk chunk(row, (index * kSegmentStrips + strip) * kWarpSize + lane_id(), width);
    if (!in_any_lane(chunk.elements)) break;
    body(chunk, strip == 0);
  }
}

LIGHTOP_DEVICE Values build_z(const RowNormForward& p, const RowChunk& chunk) {
  Values z = chunk.load(p.x);
  if (p.input_bias) add(z, chunk.load(p.input_bias, 0));
  drop_elements(p.masks, chunk, z);
  if (!p.residual) return z;
  add(z, chunk.load(p.residual));
  return unpack(pack(z, p.residual.dtype), p.residual.dtype);
}

__global__ void __launch_bounds__(kThreads)
    measure_segments(const __grid_constant__ RowNormForward p, Scratch scratch) {
  for_each_warp_task(p.rows * scratch.segments, [&](int64_t segment) {
    Moments<float> moments{};
    for_each_strip(segment, scratch, p.width, [&](const RowChunk& chunk, bool first) {
      Values z = build_z(p, chunk);
      chunk.store(p.sum, z);
      if (first && p.centered) {
        float count = __popc(chunk.elements);
        unrolled<kSize>([&](int i) { moments.pivot += z[i]; });
        sum_over_lanes(kWarpSize, moments.pivot, count);
        moments.pivot /= count;
      }
      unrolled<kSize>([&](int i) { z[i] -= moments.pivot; });
      keep_only(chunk.elements, z);
      unrolled<kSize>([&](int i) { moments.sum += z[i], moments.squares += z[i] * z[i]; });
      moments.count += __popc(chunk.elements);
    });
    sum_over_lanes(kWarpSize, moments.sum, moments.squares, moments.count);
    if (!p.centered) moments.sum = 0;
    if (lane_id() == 0) scratch.segment_records[segment] = moments;
  });
}

__global__ void __launch_bounds__(kThreads) merge_moments(const __grid_constant__ RowNormForward p, Scratch scratch) {
  for_each_warp_task(p.rows, [&](int64_t row) {
    const Moments<float>* records = scratch.segment_records + row * scratch.segments;
    // The first round finds the mean, which is then the second's pivot.
    Moments<float> total{records[0].pivot};
    for (int round = 0; round < 2; ++round) {
      total = {total.mean(p.scaling.inverse_width)};
      for (int64_t i = lane_id(); i < scratch.segments; i += kWarpSize) {
        if (records[i].count > 0) total.add(records[i]);  // a row's last segment may be empty
      }
      sum_over_lanes(kWarpSize, total.sum, total.squares);
    }
    if (lane_id() != 0) return;
    const float2 stats{total.mean(p.scaling.inverse_width),
                       rsqrtf(p.scaling.clamped(total.variance(p.scaling.inverse_width) + p.eps))};
    scratch.row_results[row] = stats;
    if (p.stats) p.stats[2 * row] = stats.x, p.stats[2 * row + 1] = stats.y;
  });
}

__global__ void __launch_bounds__(kThreads)
    write_normalised(const __grid_constant__ RowNormForward p, Scratch scratch) {
  const int64_t segments = p.rows * scratch.segments;
  for_each_warp_task(segments, [&](int64_t task) {
    // Last to first, to find the end of the first sweep still in L2.
    for_each_strip(segments - 1 - task, scratch, p.width, [&](const RowChunk& chunk, bool) {
      const float2 stats = scratch.row_results[chunk.row];
      Values y = p.sum ? chunk.load(p.sum) : build_z(p, chunk);
      const Values weight = offset_weight(p, chunk.load(p.weight, 1)), bias = chunk.load(p.bias, 0);
      unrolled<kSize>([&](int i) { y[i] = (y[i] - stats.x) * stats.y * weight[i] + bias[i]; });
      drop_path(p.masks, chunk, y);
      chunk.store(p.y, y);
    });
  });
}

struct Operands {
  LIGHTOP_DEVICE Operands(const RowNormBackward& p, const RowChunk& chunk)
      : n(chunk.load(p.saved)), grad_y(chunk.load(p.grad_y)) {
    const float* stats = reinterpret_cast<const float*>(p.stats.address(chunk.row, 0));
    rstd = stats[1];
    if (p.saved_before_dropout) drop_elements(p.masks, chunk, n);
    unrolled<kSize>([&](int i) { n[i] = (n[i] - stats[0]) * rstd; });
    drop_path(p.masks, chunk, grad_y);
  }

  Values n, grad_y;
  float rstd;
};

// A segment's record holds the sums of g and of g * n.
__global__ void __launch_bounds__(kThreads)
    project_segments(const __grid_constant__ RowNormBackward p, Scratch scratch) {
  for_each_warp_task(p.rows * scratch.segments, [&](int64_t segment) {
    float sum_g = 0, sum_gn = 0;
    for_each_strip(segment, scratch, p.width, [&](const RowChunk& chunk, bool) {
      const Operands operands(p, chunk);
      const Values weight = offset_weight(p, chunk.load(p.weight, 1));
      unrolled<kSize>([&](int i) {
        const float g = operands.grad_y[i] * weight[i];
        sum_g += g, sum_gn += g * operands.n[i];
      });
    });
    sum_over_lanes(kWarpSize, sum_g, sum_gn);
    if (lane_id() == 0) scratch.segment_records[segment] = {0, sum_g, sum_gn, 0};
  });
}

__global__ void __launch_bounds__(kThreads)
    merge_projections(const __grid_constant__ RowNormBackward p, Scratch scratch) {
  for_each_warp_task(p.rows, [&](int64_t row) {
    const Moments<float>* records = scratch.segment_records + row * scratch.segments;
    float sum_g = 0, sum_gn = 0;
    for (int64_t i = lane_id(); i < scratch.segments; i += kWarpSize) {
      sum_g += records[i].sum, sum_gn += records[i].squares;
    }
    sum_over_lanes(kWarpSize, sum_g, sum_gn);
    if (lane_id() != 0) return;
    const float rstd = *reinterpret_cast<const float*>(p.stats.address(row, 1));
    scratch.row_results[row] = {p.centered ? sum_g * p.scaling.inverse_width : 0, p.scaling.projection(sum_gn, rstd)};
  });
}

// A warp takes one strip of columns down every `bands`-th row, and leaves that band's partial sums.
__global__ void __launch_bounds__(kThreads)
    write_gradients(const __grid_constant__ RowNormBackward p, Scratch scratch, int bands, int64_t strips) {
  for_each_warp_task(bands * strips, [&](int64_t task) {
    const int64_t band = task / strips;
    RowChunk chunk(p.rows - 1 - band, task % strips * kWarpSize + lane_id(), p.width);
    const Values weight = offset_weight(p, chunk.load(p.weight, 1));
    Values grad_input_bias{}, grad_weight{}, grad_bias{};
    for (; chunk.row >= 0; chunk.row -= bands) {
      const Operands operands(p, chunk);
      const float2 means = scratch.row_results[chunk.row];
      Values grad;
      unrolled<kSize>([&](int i) {
        grad_weight[i] += operands.grad_y[i] * operands.n[i];
        grad[i] = (operands.grad_y[i] * weight[i] - means.x - operands.n[i] * means.y) * operands.rstd;
      });
      add(grad_bias, operands.grad_y);
      if (p.grad_sum) add(grad, chunk.load(p.grad_sum));
      chunk.store(p.grad_residual, grad);
      drop_elements(p.masks, chunk, grad);
      add(grad_input_bias, grad);
      chunk.store(p.grad_x, grad);
    }
    chunk.row = band;
    auto leave_partial = [&](const ColumnSum& sum, const Values& totals) {
      if (sum)
        chunk.store({reinterpret_cast<char*>(sum.partials), 4 * ColumnSum::pitch(p.width), LIGHTOP_FLOAT32}, totals);
    };
    leave_partial(p.grad_input_bias, grad_input_bias);
    leave_partial(p.grad_weight, grad_weight);
    leave_partial(p.grad_bias, grad_bias);
  });
}

Grid warp_grid(int64_t tasks, const Launch& launch) { return striding_grid(tasks * kWarpSize, kThreads, launch); }

}  // namespace

int64_t streaming_scratch_floats(int64_t rows, int64_t width) {
  return rows * (segment_count(width) * sizeof(Moments<float>) + sizeof(float2)) / sizeof(float);
}

int streaming_partial_rows(int64_t rows, int64_t width, const DeviceInfo& device) {
  constexpr int64_t kWarpsPerMultiprocessor = 48;
  const int64_t wanted = ceil_div(kWarpsPerMultiprocessor * device.multiprocessors, strip_count(width));
  return std::min(rows, round_up(wanted, RowChunk::period(width)));  // so that a warp keeps its columns
}

void enqueue_streaming(const RowNormForward& p, float* memory, const Launch& launch) {
  const Scratch scratch(memory, p.rows, p.width);
  const Grid segments = warp_grid(p.rows * scratch.segments, launch);
  enqueue<measure_segments>(segments, launch, p, scratch);
  enqueue<merge_moments>(warp_grid(p.rows, launch), launch, p, scratch);
  enqueue<write_normalised>(segments, launch, p, scratch);
}

void enqueue_streaming(const RowNormBackward& p, float* memory, const Launch& launch) {
  const Scratch scratch(memory, p.rows, p.width);
  const int bands = streaming_partial_rows(p.rows, p.width, device_of(launch));
  enqueue<project_segments>(warp_grid(p.rows * scratch.segments, launch), launch, p, scratch);
  enqueue<merge_projections>(warp_grid(p.rows, launch), launch, p, scratch);
  const int64_t strips = strip_count(p.width);
  enqueue<write_gradients>(warp_grid(bands * strips, launch), launch, p, scratch, bands, strips);
}

}  // namespace lightop::row_norm::gpu
