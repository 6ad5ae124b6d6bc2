// The rotary embedding at any strides and widths: a warp takes a head, an element to a lane at a time.
#include "gpu/launch.cuh"
#include "rope/gpu/kernels.cuh"
#include "runtime/divisor.h"

namespace lightop::rope::gpu {

namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
static_assert(kPartialRowMultiple % kWarps == 0, "each warp has a row of partial sums");

struct SidePlan : DeviceSide {
  Divisor heads;
  int64_t rows;
};

struct Plan : Settings {
  SidePlan sides[kSides];
  Divisor positions;
};

LIGHTOP_DEVICE void embed_head(const Plan& p, const SidePlan& side, int64_t row, int64_t warp) {
  const Divisor::Result token = side.heads.divide(row), sample = p.positions.divide(token.quotient);
  auto row_of = [&](const Heads& tensor) { return Row(tensor, sample.quotient, sample.remainder, token.remainder); };
  const Row source = row_of(side.source), target = row_of(side.target), cos = row_of(p.cos), sin = row_of(p.sin);
  auto for_each_column = [&](auto body) {
#pragma unroll 1
    for (int64_t column = lane_id(); column < p.depth; column += kWarpSize) body(column);
  };
  auto weight = [&](int64_t column) {
    return side.weight ? side.weight.value(side.weight.load_one(column)) + p.weight_offset : 1.f;
  };
  auto rotated = [&](int64_t column, auto value) {
    if (column >= p.rotary) return value(column);
    const int64_t partner = partner_of(p, column);
    const float sine = sin[p.is_backward ? partner : column];
    return value(column) * cos[column] + value(partner) * ((column < partner) == p.is_backward ? sine : -sine);
  };

  if (!p.is_backward || !p.normalises) {
    float squares = 0;
    if (p.normalises) for_each_column([&](int64_t column) { squares += source[column] * source[column]; });
    sum_over_lanes(kWarpSize, squares);
    const float rstd = p.normalises ? rsqrtf(squares / p.depth + p.eps) : 1;
    for_each_column([&](int64_t column) {
      target.set(column, rotated(column, [&](int64_t each) { return source[each] * rstd * weight(each); }));
    });
    return;
  }

  const Row x = row_of(side.saved);
  auto grad_n = [&](int64_t column) { return rotated(column, [&](int64_t each) { return source[each]; }); };
  float squares = 0, products = 0;
  for_each_column([&](int64_t column) {
    squares += x[column] * x[column];
    products += grad_n(column) * weight(column) * x[column];
  });
  sum_over_lanes(kWarpSize, squares, products);
  const float rstd = rsqrtf(squares / p.depth + p.eps), mean = products / p.depth * rstd;
  for_each_column([&](int64_t column) {
    const float grad = grad_n(column), unit = x[column] * rstd;
    if (side.grad_weight) side.grad_weight.partial(warp, column, p.depth) += grad * unit;
    target.set(column, (grad * weight(column) - unit * mean) * rstd);
  });
}

__global__ void __launch_bounds__(kThreads) embed_heads(const __grid_constant__ Plan p) {
  const SidePlan& side = p.sides[blockIdx.y];
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  for (int64_t column = lane_id(); side.grad_weight && column < p.depth; column += kWarpSize) {
    side.grad_weight.partial(warp, column, p.depth) = 0;
  }
  for (int64_t row = warp; row < side.rows; row += int64_t{gridDim.x} * kWarps) embed_head(p, side, row, warp);
}

}  // namespace

void enqueue_baseline(const Problem& problem, const DeviceSides& sides, const Launch& launch) {
  Plan p{problem, {}, Divisor(problem.positions)};
  for (int each = 0; each < kSides; ++each) {
    const int64_t heads = problem.sides[each].heads;
    p.sides[each] = {sides.each[each], Divisor(std::max<int64_t>(heads, 1)), problem.tokens() * heads};
  }
  const int64_t blocks =
      sides.has_sums() ? sides.partial_rows / kWarps : ceil_div(std::max(p.sides[0].rows, p.sides[1].rows), kWarps);
  Grid grid = task_grid(blocks, kThreads);
  grid.blocks.y = kSides;
  enqueue<embed_heads>(grid, launch, p);
  sides.finish_sums(grid.blocks.x * kWarps, problem.depth, launch);
}

}  // namespace lightop::rope::gpu
