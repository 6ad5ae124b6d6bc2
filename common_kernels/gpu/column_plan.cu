#include "gpu/column_plan.h"

#include <algorithm>
#include <numeric>

#include "gpu/warp.cuh"

namespace lightop::gpu {
namespace {

// Fewer rows for each thread would not repay its setting up.
constexpr int kFewestSteps = 4;

ColumnPlan plan_with_lanes(ColumnShape shape, int chunk_size, int64_t lanes) {
  const int64_t chunks = shape.batches * shape.width / chunk_size;
  return {
      shape, chunk_size, static_cast<int>(lanes), static_cast<int>(kColumnThreads / lanes), 1, ceil_div(chunks, lanes)};
}

// As many as leave no thread without a row.
int64_t lanes_for_few_rows(int64_t rows) { return kColumnThreads / ceil_div(rows, kFewestSteps); }

}  // namespace

ColumnPlan plan_columns(ColumnShape shape, int chunk_size, int64_t blocks) {
  const int64_t chunks = shape.batches * shape.width / chunk_size;
  // Equal slabs, which begin on whole memory sectors.
  const int64_t slabs = ceil_div(chunks, std::max<int64_t>(kWarpSize, lanes_for_few_rows(shape.rows) & ~1));
  ColumnPlan plan = plan_with_lanes(shape, chunk_size, slabs == 1 ? chunks : round_up(ceil_div(chunks, slabs), 2));
  plan.parts = std::clamp<int64_t>(blocks / plan.slabs, 1, ceil_div(shape.rows, plan.depth * kFewestSteps));
  return plan;
}

std::optional<ColumnPlan> plan_whole_columns(ColumnShape shape, int chunk_size, int64_t group_width,
                                             const DeviceInfo& device) {
  // Within this many steps, a block takes less time than two more launches would.
  constexpr int kShortWalk = 16, kShortestRun = 32;
  const int64_t chunks = shape.batches * shape.width / chunk_size, enough_blocks = 2 * device.multiprocessors;
  const int64_t granule = std::lcm(group_width, chunk_size) / chunk_size;
  if (granule > kColumnThreads) return {};
  // Wide slabs read memory best, but narrow ones make more blocks.
  const int64_t widest = std::max<int64_t>(kWarpSize, lanes_for_few_rows(shape.rows));
  const int64_t wanted =
      std::min(std::clamp<int64_t>(chunks / enough_blocks, kShortestRun / chunk_size, widest), chunks);
  const ColumnPlan plan =
      plan_with_lanes(shape, chunk_size, std::min(round_up(wanted, granule), kColumnThreads / granule * granule));
  if (plan.slabs < enough_blocks && shape.rows > plan.depth * kShortWalk) return {};
  return plan;
}

}  // namespace lightop::gpu
