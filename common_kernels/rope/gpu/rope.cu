#include "gpu/launch.cuh"
#include "rope/gpu/kernels.cuh"

namespace lightop::rope::gpu {

DeviceSides::DeviceSides(const Problem& problem, Launch& launch) {
  constexpr int64_t kRowsPerMultiprocessor = 16, kMostPartialSums = 1 << 20;
  const int64_t heads = problem.tokens() * std::max(problem.sides[0].heads, problem.sides[1].heads);
  const int64_t useful = std::min(heads, kRowsPerMultiprocessor * device_of(launch).multiprocessors);
  partial_rows = round_up(std::min(useful, ceil_div(kMostPartialSums, problem.depth)), kPartialRowMultiple);
  for (int index = 0; index < kSides; ++index) {
    const Side& side = problem.sides[index];
    const ColumnSum grad_weight(side.grad_weight, partial_rows, launch);
    each[index] = {side.source, side.target, side.saved, Vector(side.weight), grad_weight};
  }
}

namespace {

void solve(const Problem& problem, Launch& launch) {
  if (!problem.has_work()) {
    for (const Side& side : problem.sides) fill_zero(side.grad_weight, launch);
    return;
  }
  const DeviceSides sides(problem, launch);
  if (!launch.sizing() && !try_resident(problem, sides, launch)) enqueue_baseline(problem, sides, launch);
}

}  // namespace

void rope(const RopeArgs& args, Launch& launch) { solve(Problem(args), launch); }

void rope_backward(const RopeBackwardArgs& args, Launch& launch) { solve(Problem(args), launch); }

}  // namespace lightop::rope::gpu
