#include "channel_norm/gpu/planar_plan.h"

#include "gpu/chunk_build.cuh"

namespace lightop::channel_norm::gpu {
namespace {

// A thread's share of shared memory when its multiprocessor is full.
constexpr int kKeptChunks = 12;
// A second sweep still finds this many times that in L2.
constexpr int kCachedShare = 3;
// Of blocks, when sets are cut into parts.
constexpr int kWaves = 16;

// Lanes that reduce together are a power of two, or whole warps.
int64_t padded(int64_t lanes) { return lanes < kWarpSize ? next_power_of_two(lanes) : round_up(lanes, kWarpSize); }

struct LineSplit {
  int64_t across, down, steps;
  bool steps_down;

  int64_t lanes() const { return padded(across * down); }
};

// The fewest lanes that sweep a line in at most `steps` steps. With edges, a lane keeps to one plane.
LineSplit split_line(int64_t planes, int64_t plane_chunks, int64_t steps, bool has_edges) {
  constexpr int kLanesPerCacheLine = 8;
  const int64_t down = ceil_div(planes, steps);
  const int64_t across = std::min(
      padded(std::max<int64_t>(ceil_div(plane_chunks, steps), planes > 1 || has_edges ? kLanesPerCacheLine : 1)),
      plane_chunks);
  const LineSplit downwards{plane_chunks, down, ceil_div(planes, down), true};
  const LineSplit sideways{across, planes, ceil_div(plane_chunks, across), false};
  return planes > 1 && !has_edges && downwards.lanes() <= sideways.lanes() ? downwards : sideways;
}

int64_t set_threads(const ChannelShape& shape, const LineSplit& line) {
  return round_up(shape.group_channels * line.lanes(), kWarpSize);
}

}  // namespace

PlanarPlan::PlanarPlan(const ChannelShape& shape, int chunk_size, int tensors, bool reduces, const DeviceInfo& device)
    : chunk_size(chunk_size), has_edges(shape.plane_size % chunk_size != 0), groups(shape.groups) {
  const int64_t plane_chunks = shape.plane_size / chunk_size;
  // Single elements are never kept, and a thread needs as many to repay its setting up.
  const int64_t kept_steps = (chunk_size == 1 ? kChunkSizes[0] : 1) * kKeptChunks / tensors;
  const int64_t filling_steps =
      ceil_div(shape.sets() * shape.set_size() / chunk_size, device.multiprocessors * kPlanarThreads);
  const int64_t usual_steps = std::min(filling_steps, kept_steps);
  const int largest_cluster = device.resident_clusters[kMaxClusterSize] > 0 ? kMaxClusterSize : 1;
  auto split_for = [&](int64_t steps) { return split_line(shape.planes, plane_chunks, steps, has_edges); };

  // Few sets fill the GPU only if they are cut into parts, which is worth a second launch once they are long.
  const bool sets_are_few = shape.sets() * largest_cluster < device.multiprocessors;
  const int64_t longest = (sets_are_few ? 1 : kCachedShare) * kept_steps;
  int64_t steps = usual_steps;
  while (steps <= longest && set_threads(shape, split_for(steps)) > largest_cluster * kPlanarThreads) ++steps;
  const bool stays_whole = reduces && steps <= longest;
  const LineSplit line = split_for(stays_whole ? steps : std::max(ceil_div(filling_steps, kWaves), usual_steps));

  // Smaller blocks spread a problem of one wave more evenly.
  const int usual_threads = filling_steps <= kept_steps ? kPlanarThreads / 2 : kPlanarThreads;
  const int64_t all_threads = set_threads(shape, line);
  const int64_t most_blocks =
      std::min(ceil_div(all_threads, usual_threads), stays_whole ? largest_cluster : all_threads);
  const int threads = round_up(ceil_div(all_threads, most_blocks), kWarpSize);
  const int64_t blocks = ceil_div(all_threads, threads);
  team = RowTeam::of(threads, stays_whole ? blocks : 1);
  parts = Divisor(stays_whole ? 1 : blocks);

  line_lanes = Divisor(line.lanes()), across = Divisor(line.across), down = line.down, steps_down = line.steps_down;
  segment_lanes = std::min<int64_t>(line.lanes(), kWarpSize);
  stride = steps_down ? down * shape.channels * shape.plane_size : line.across * chunk_size;
  whole_steps = steps_down ? shape.planes / down : plane_chunks / line.across;
  extra_lanes = steps_down ? shape.planes % down : plane_chunks % line.across;
}

}  // namespace lightop::channel_norm::gpu
