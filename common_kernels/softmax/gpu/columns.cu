// Softmax on the GPU over an axis that is not the last. softmax/problem.h has the formulas.
//
// A thread walks down its columns (gpu/column_plan.h), so loads coalesce and nothing is transposed. One sweep
// measures, and a second, last to first and so mostly from L2, writes.
#include <cmath>

#include "gpu/chunk_build.cuh"
#include "gpu/column_walk.cuh"
#include "softmax/gpu/gradient.cuh"
#include "softmax/gpu/problem.cuh"

namespace lightop::softmax::gpu {
namespace {

constexpr int kBlocks = 3;  // on a multiprocessor

struct Problem {
  bool logarithm;
  Matrix input, grad_y, output;
  float2* records;  // [parts, columns]
};

// For each column, a maximum and the sum of exponentials about it.
template <int kSize>
struct Exponentials {
  Chunk<kSize> maximum = filled<kSize>(kLowestMaximum), sum{};

  // One of the two sums keeps its scale, so one exponential does.
  LIGHTOP_DEVICE void merge(const Exponentials& other) {
    unrolled<kSize>([&](int i) {
      const float rise = other.maximum[i] - maximum[i], factor = Math::exp(-fabsf(rise));
      sum[i] = rise > 0 ? sum[i] * factor + other.sum[i] : sum[i] + other.sum[i] * factor;
      maximum[i] = fmaxf(maximum[i], other.maximum[i]);
    });
  }
};

// Calls body(first, second) with the two halves of the records, for this thread's share of the parts.
template <int kSize, class Body>
LIGHTOP_DEVICE void for_each_part(const Problem& p, const ColumnPlan& plan, const ColumnWalk& walk, Body body) {
  for (int part = walk.level; walk.has_columns && part < plan.parts; part += plan.depth) {
    Chunk<kSize> first, second;
    unrolled<kSize>([&](int i) {
      const float2 record = p.records[part * plan.columns() + walk.flat_column + i];
      first[i] = record.x, second[i] = record.y;
    });
    body(first, second);
  }
}

template <int kSize>
LIGHTOP_DEVICE void leave_records(const Problem& p, const ColumnPlan& plan, const ColumnWalk& walk,
                                  const Chunk<kSize>& first, const Chunk<kSize>& second) {
  if (!walk.is_leader()) return;
  unrolled<kSize>([&](int i) { p.records[walk.part * plan.columns() + walk.flat_column + i] = {first[i], second[i]}; });
}

template <class Build>
__global__ void __launch_bounds__(kColumnThreads, kBlocks)
    softmax_down_columns(const __grid_constant__ Problem p, const __grid_constant__ ColumnPlan plan, Phases phases) {
  constexpr int kSize = Build::kSize, kInFlight = 4;
  using Values = Chunk<kSize>;
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    auto load = [&](Spot<1> spot) { return Build::load(p.input, spot[0]); };
    Exponentials<kSize> totals;
    if (phases == Phases::kApply) {
      for_each_part<kSize>(p, plan, walk,
                           [&](const Values& maximum, const Values& sum) { totals.merge({maximum, sum}); });
    } else {
      walk.strand(plan.width).for_each<kInFlight>(load, [&](Spot<1>, const auto& raw) {
        totals.merge({Build::unpack(p.input, raw), filled<kSize>(1)});
      });
    }
    totals = walk.reduce_down(totals);
    if (phases == Phases::kMeasure) return leave_records(p, plan, walk, totals.maximum, totals.sum);

    Values factor;
    unrolled<kSize>([&](int i) {
      // An infinite logit spoils its whole column, as it does in the formula.
      const float sum = totals.maximum[i] == INFINITY ? NAN : totals.sum[i];
      factor[i] = p.logarithm ? logf(sum) : Math::reciprocal(sum);
    });
    walk.strand(plan.width).reversed().for_each<kInFlight>(load, [&](Spot<1> spot, const auto& raw) {
      Values y = Build::unpack(p.input, raw);
      unrolled<kSize>([&](int i) {
        const float shifted = y[i] - totals.maximum[i];
        y[i] = p.logarithm ? shifted - factor[i] : Math::exp(shifted) * factor[i];
      });
      Build::store(p.output, spot[0], y);
    });
  });
}

template <class Build>
__global__ void __launch_bounds__(kColumnThreads, kBlocks)
    softmax_down_columns_backward(const __grid_constant__ Problem p, const __grid_constant__ ColumnPlan plan,
                                  Phases phases) {
  constexpr int kSize = Build::kSize, kInFlight = 3;
  using Values = Chunk<kSize>;
  struct Loaded {
    typename Build::Raw y, grad_y;
  };
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    auto load = [&](Spot<1> spot) { return Loaded{Build::load(p.input, spot[0]), Build::load(p.grad_y, spot[0])}; };
    Values sum{};
    if (phases == Phases::kApply) {
      for_each_part<kSize>(p, plan, walk, [&](const Values& part, const Values&) { add(sum, part); });
    } else {
      walk.strand(plan.width).for_each<kInFlight>(load, [&](Spot<1>, const Loaded& loaded) {
        Values term = Build::unpack(p.grad_y, loaded.grad_y);
        if (!p.logarithm) multiply(term, Build::unpack(p.input, loaded.y));
        add(sum, term);
      });
    }
    sum = walk.reduce_down(ColumnTotals<kSize>{sum}).sums;
    if (phases == Phases::kMeasure) return leave_records(p, plan, walk, sum, Values{});

    walk.strand(plan.width).reversed().for_each<kInFlight>(load, [&](Spot<1> spot, const Loaded& loaded) {
      const Values y = Build::unpack(p.input, loaded.y), grad_y = Build::unpack(p.grad_y, loaded.grad_y);
      Build::store(p.output, spot[0], logit_gradient(p.logarithm, y, grad_y, sum));
    });
  });
}

ColumnPlan best_plan(const SoftmaxShape& shape, int chunk_size, const DeviceInfo& device) {
  const ColumnShape columns{shape.batches, shape.keys, shape.columns};
  if (const auto whole = plan_whole_columns(columns, chunk_size, 1, device)) return *whole;
  // Every part reads all the parts' records, which must stay few beside its own rows.
  return plan_columns(columns, chunk_size, kBlocks * device.multiprocessors, 1 + std::sqrt(shape.keys) / 4);
}

}  // namespace

void softmax_columns(const SoftmaxShape& shape, bool logarithm, const Tensor& input, const Tensor& grad_y,
                     const Tensor& output, Launch& launch) {
  const DeviceInfo& device = device_of(launch);
  const AsMatrix inputs(input, launch, AsMatrix::kDense), grad_ys(grad_y, launch, AsMatrix::kDense),
      outputs(output, launch, AsMatrix::kDense);
  const int64_t parts =
      most_over_chunk_sizes(shape.columns, [&](int size) { return best_plan(shape, size, device).parts; });
  const Problem p{logarithm, inputs.with_width(shape.columns), grad_ys.with_width(shape.columns),
                  outputs.with_width(shape.columns),
                  launch.take<float2>(parts > 1 ? parts * shape.batches * shape.columns : 0)};
  if (launch.sizing()) return;

  inputs.prepare(launch), grad_ys.prepare(launch);
  const ColumnPlan plan = best_plan(shape, widest_chunk(shape.columns, {p.input, p.grad_y, p.output}), device);
  with_chunk_build(plan.chunk_size, p.input.dtype, [&](auto build) {
    using Build = decltype(build);
    if (grad_y)
      return enqueue_phases<softmax_down_columns_backward<Build>>(plan.parts, grid_for(plan), launch, p, plan);
    enqueue_phases<softmax_down_columns<Build>>(plan.parts, grid_for(plan), launch, p, plan);
  });
}

}  // namespace lightop::softmax::gpu
