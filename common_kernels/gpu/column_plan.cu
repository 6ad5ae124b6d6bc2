#include "gpu/column_plan.h"

#include <algorithm>
#include <numeric>

#include "gpu/warp.cuh"

namespace lightop::gpu {
namespace {

// Fewer rows for each thread would not repay its setting up.
constexpr int kFewestSteps = 4;

// As many as leave no thread without a row.
int64_t lanes_for_few_rows(int64_t rows) { return kColumnThreads / ceil_div(rows, kFewestSteps); }

}  // namespace

ColumnPlan::ColumnPlan(ColumnShape shape, int chunk_size, int lanes, int64_t most_parts)
    : ColumnShape(shape),
      chunk_size(chunk_size),
      lanes(lanes),
      depth(kColumnThreads / lanes),
      parts(std::clamp<int64_t>(most_parts, 1, ceil_div(rows, depth * kFewestSteps))),
      slabs(ceil_div(columns(), slab_width())),
      by_width(width),
      whole_steps(rows / (parts * depth)),
      extra_rows(rows % (parts * depth)) {}

ColumnPlan plan_columns(ColumnShape shape, int chunk_size, int64_t blocks, int64_t most_parts) {
  const int64_t chunks = shape.batches * shape.width / chunk_size;
  // Few rows widen the slabs only while those fill the GPU, because a block sets its columns up one after another.
  const int64_t fewest_lanes = std::min(lanes_for_few_rows(shape.rows), ceil_div(chunks, blocks)) & ~1;
  // Equal slabs, which begin on whole memory sectors.
  auto with_lanes = [&](int64_t most_lanes) {
    const int64_t slabs = ceil_div(chunks, std::max(most_lanes, fewest_lanes));
    const int lanes = slabs == 1 ? chunks : round_up(ceil_div(chunks, slabs), 2);
    return ColumnPlan(shape, chunk_size, lanes, std::min(blocks / slabs, most_parts));
  };
  auto fill = [&](const ColumnPlan& plan) { return 1.f * plan.tasks() / round_up(plan.tasks(), blocks); };

  // Narrow slabs leave fewer partial sums, but waste more of the cache lines that they share. Wider ones are taken
  // where they fill the last wave of blocks clearly better.
  constexpr int kElementsPerLine = 64;
  constexpr float kClearGain = 1.1f;
  const int narrowest = chunk_size == 8 && shape.width % kElementsPerLine == 0 ? 16 : 32;
  ColumnPlan best = with_lanes(narrowest);
  for (int lanes = 2 * narrowest; lanes <= kColumnThreads && kClearGain * fill(best) < 1; lanes *= 2) {
    if (const ColumnPlan wider = with_lanes(lanes); fill(wider) > kClearGain * fill(best)) best = wider;
  }
  return best;
}

std::optional<ColumnPlan> plan_whole_columns(ColumnShape shape, int chunk_size, int64_t group_width,
                                             const DeviceInfo& device) {
  // Within this many steps, a block takes less time than two more launches would.
  constexpr int kShortWalk = 16, kShortestRun = 32;
  // Two on nearly every multiprocessor.
  const int64_t chunks = shape.batches * shape.width / chunk_size, enough_blocks = 2 * device.multiprocessors * 19 / 20;
  const int64_t granule = std::lcm(group_width, chunk_size) / chunk_size;
  if (granule > kColumnThreads) return {};
  // Wide slabs read memory best, but narrow ones make more blocks.
  const int64_t widest = std::max<int64_t>(kWarpSize, lanes_for_few_rows(shape.rows));
  const int64_t wanted =
      std::min(std::clamp<int64_t>(chunks / enough_blocks, kShortestRun / chunk_size, widest), chunks);
  const ColumnPlan plan(shape, chunk_size, std::min(round_up(wanted, granule), kColumnThreads / granule * granule), 1);
  if (plan.slabs < enough_blocks && shape.rows > plan.depth * kShortWalk) return {};
  return plan;
}

}  // namespace lightop::gpu
