// Row norms on the GPU for rows that are too wide for registers, or misaligned. The formulas are those of
// resident_forward.cuh and resident_backward.cuh.
//
// Each direction takes three launches: warps measure segments of rows, warps merge each row's segments,
// and a second sweep writes the results. Splitting rows into segments fills the GPU even with one row.
#include "gpu/dropout.cuh"
#include "gpu/launch.cuh"
#include "row_norm/problem.cuh"

namespace lightop::gpu {
namespace {

constexpr int kSize = philox::kFields;
constexpr int kThreads = 256, kBlockWarps = kThreads / kWarpSize;
constexpr int kStripWidth = kWarpSize * kSize;  // what a warp moves at once
constexpr int kSegmentWidth = 4 * kStripWidth;
using Values = Chunk<kSize>;

// The scratch memory: a record for each segment, then two floats for each row.
struct Scratch {
  Scratch(float* memory, int64_t rows, int64_t width)
      : segments(ceil_div(width, kSegmentWidth)),
        segment_records(reinterpret_cast<Moments<float>*>(memory)),
        row_results(reinterpret_cast<float2*>(segment_records + rows * segments)) {}

  int64_t segments;
  Moments<float>* segment_records;
  float2* row_results;
};

struct Place {
  int64_t row, column;
  ElementSet elements;

  LIGHTOP_DEVICE Place(int64_t row, int64_t strip_start, int64_t width)
      : row(row), column(strip_start + lane_id() * kSize), elements(elements_within<kSize>(column, width)) {}

  LIGHTOP_DEVICE Values load(const Matrix& matrix) const {
    return unpack(load_some<kSize>(matrix.address(row, column), matrix.dtype, elements), matrix.dtype);
  }
  LIGHTOP_DEVICE Values load(const Vector& vector, float neutral) const {
    return vector.unpack_or(neutral, vector.load<kSize>(column, elements));
  }
  LIGHTOP_DEVICE void store(const Matrix& matrix, const Values& values) const {
    if (matrix) store_some(matrix.address(row, column), matrix.dtype, elements, pack(values, matrix.dtype));
  }
  LIGHTOP_DEVICE void apply_dropout(const Masks& masks, Values& values) const {
    if (!masks.drops_elements) return;
    unaligned_mask(masks.global.first_element(row) + column, masks.dropout.seed()).apply(masks.dropout, values);
  }
  LIGHTOP_DEVICE void apply_droppath(const Masks& masks, Values& values) const {
    if (!masks.drops_samples) return;
    const float path = masks.row_multiplier(row, masks.dropout.seed());
    unrolled<kSize>([&](int i) { values[i] *= path; });
  }
};

template <class Body>
LIGHTOP_DEVICE void for_each_warp_task(int64_t tasks, Body body) {
  const int64_t first = int64_t{blockIdx.x} * kBlockWarps + threadIdx.x / kWarpSize;
  for (int64_t task = first; task < tasks; task += int64_t{gridDim.x} * kBlockWarps) body(task);
}

template <class Body>
LIGHTOP_DEVICE void for_each_strip(int64_t segment, const Scratch& scratch, int64_t width, Body body) {
  const int64_t row = segment / scratch.segments, start = segment % scratch.segments * kSegmentWidth;
  for (int64_t strip = start; strip < min(start + kSegmentWidth, width); strip += kStripWidth) {
    body(Place(row, strip, width), strip == start);
  }
}

LIGHTOP_DEVICE Values build_z(const RowNormForward& p, const Place& place) {
  Values z = place.load(p.x);
  if (p.input_bias) add(z, place.load(p.input_bias, 0));
  place.apply_dropout(p.masks, z);
  if (!p.residual) return z;
  add(z, place.load(p.residual));
  return unpack(pack(z, p.residual.dtype), p.residual.dtype);
}

__global__ void __launch_bounds__(kThreads)
    measure_segments(const __grid_constant__ RowNormForward p, Scratch scratch) {
  for_each_warp_task(p.rows * scratch.segments, [&](int64_t segment) {
    Moments<float> moments{};
    for_each_strip(segment, scratch, p.width, [&](const Place& place, bool first) {
      Values z = build_z(p, place);
      place.store(p.sum, z);
      if (first && p.centered) {
        float count = __popc(place.elements);
        unrolled<kSize>([&](int i) { moments.pivot += z[i]; });
        sum_over_lanes(kWarpSize, moments.pivot, count);
        moments.pivot /= count;
      }
      unrolled<kSize>([&](int i) { z[i] -= moments.pivot; });
      keep_only(place.elements, z);
      unrolled<kSize>([&](int i) { moments.sum += z[i], moments.squares += z[i] * z[i]; });
      moments.count += __popc(place.elements);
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
      total = {total.mean(p.inverse_width)};
      for (int64_t i = lane_id(); i < scratch.segments; i += kWarpSize) total.add(records[i]);
      sum_over_lanes(kWarpSize, total.sum, total.squares);
    }
    if (lane_id() != 0) return;
    const float2 stats{total.mean(p.inverse_width), rsqrtf(total.variance(p.inverse_width) + p.eps)};
    scratch.row_results[row] = stats;
    if (p.stats) p.stats[2 * row] = stats.x, p.stats[2 * row + 1] = stats.y;
  });
}

__global__ void __launch_bounds__(kThreads)
    write_normalised(const __grid_constant__ RowNormForward p, Scratch scratch) {
  const int64_t segments = p.rows * scratch.segments;
  for_each_warp_task(segments, [&](int64_t task) {
    // Last to first, to find the end of the first sweep still in L2.
    for_each_strip(segments - 1 - task, scratch, p.width, [&](const Place& place, bool) {
      const float2 stats = scratch.row_results[place.row];
      Values y = p.sum ? place.load(p.sum) : build_z(p, place);
      const Values weight = place.load(p.weight, 1), bias = place.load(p.bias, 0);
      unrolled<kSize>([&](int i) { y[i] = (y[i] - stats.x) * stats.y * weight[i] + bias[i]; });
      place.apply_droppath(p.masks, y);
      place.store(p.y, y);
    });
  });
}

struct Operands {
  LIGHTOP_DEVICE Operands(const RowNormBackward& p, const Place& place)
      : n(place.load(p.saved)), grad_y(place.load(p.grad_y)) {
    const float* stats = reinterpret_cast<const float*>(p.stats.address(place.row, 0));
    rstd = stats[1];
    if (p.saved_before_dropout) place.apply_dropout(p.masks, n);
    unrolled<kSize>([&](int i) { n[i] = (n[i] - stats[0]) * rstd; });
    place.apply_droppath(p.masks, grad_y);
  }

  Values n, grad_y;
  float rstd;
};

// A segment's record holds the sums of g and of g * n.
__global__ void __launch_bounds__(kThreads)
    project_segments(const __grid_constant__ RowNormBackward p, Scratch scratch) {
  for_each_warp_task(p.rows * scratch.segments, [&](int64_t segment) {
    float sum_g = 0, sum_gn = 0;
    for_each_strip(segment, scratch, p.width, [&](const Place& place, bool) {
      const Operands operands(p, place);
      const Values weight = place.load(p.weight, 1);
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
    if (lane_id() == 0) scratch.row_results[row] = {p.centered ? sum_g * p.inverse_width : 0, sum_gn * p.inverse_width};
  });
}

// A warp takes one strip of columns down every `bands`-th row, and leaves that band's partial sums.
__global__ void __launch_bounds__(kThreads)
    write_gradients(const __grid_constant__ RowNormBackward p, Scratch scratch, int bands) {
  const int64_t strips = ceil_div(p.width, kStripWidth);
  for_each_warp_task(bands * strips, [&](int64_t task) {
    const Place band(task / strips, task % strips * kStripWidth, p.width);
    const Values weight = band.load(p.weight, 1);
    Values grad_input_bias{}, grad_weight{}, grad_bias{};
    Place place = band;
    for (place.row = p.rows - 1 - band.row; place.row >= 0; place.row -= bands) {
      const Operands operands(p, place);
      const float2 means = scratch.row_results[place.row];
      Values grad;
      unrolled<kSize>([&](int i) {
        grad_weight[i] += operands.grad_y[i] * operands.n[i];
        grad[i] = (operands.grad_y[i] * weight[i] - means.x - operands.n[i] * means.y) * operands.rstd;
      });
      add(grad_bias, operands.grad_y);
      if (p.grad_sum) add(grad, place.load(p.grad_sum));
      place.store(p.grad_residual, grad);
      place.apply_dropout(p.masks, grad);
      add(grad_input_bias, grad);
      place.store(p.grad_x, grad);
    }
    auto leave_partial = [&](const ColumnSum& sum, const Values& totals) {
      if (sum)
        band.store({reinterpret_cast<char*>(sum.partials), 4 * ColumnSum::pitch(p.width), LIGHTOP_FLOAT32}, totals);
    };
    leave_partial(p.grad_input_bias, grad_input_bias);
    leave_partial(p.grad_weight, grad_weight);
    leave_partial(p.grad_bias, grad_bias);
  });
}

Grid warp_grid(int64_t tasks, const Launch& launch) { return striding_grid(tasks * kWarpSize, kThreads, launch); }

}  // namespace

int64_t streaming_scratch_floats(int64_t rows, int64_t width) {
  return rows * (ceil_div(width, kSegmentWidth) * sizeof(Moments<float>) + sizeof(float2)) / sizeof(float);
}

int streaming_partial_rows(int64_t rows, int64_t width, const DeviceInfo& device) {
  constexpr int64_t kWarpsPerMultiprocessor = 48;
  return std::min(rows, ceil_div(kWarpsPerMultiprocessor * device.multiprocessors, ceil_div(width, kStripWidth)));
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
  enqueue<write_gradients>(warp_grid(bands * ceil_div(p.width, kStripWidth), launch), launch, p, scratch, bands);
}

}  // namespace lightop::gpu
