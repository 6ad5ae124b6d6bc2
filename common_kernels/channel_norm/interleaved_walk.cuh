// How a grid shares out a channel norm in interleaved order.
//
// A thread walks down its channels (gpu/column_plan.h), with their parameters and sums in registers, and each
// block leaves a record for each of its channels. Teams of lanes then merge each set's records. If a block has
// whole sets it does that itself, between its two sweeps. Otherwise the three steps are three launches.
#pragma once

#include "channel_norm/elements.cuh"
#include "gpu/column_walk.cuh"

namespace lightop::gpu {

constexpr int kInterleavedBlocks = 2;  // on a multiprocessor, at 128 registers

struct InterleavedPlan : ColumnPlan {
  InterleavedPlan(const ChannelShape& shape, int chunk_size, const DeviceInfo& device) {
    const ColumnShape columns{shape.samples, shape.line_size, shape.channels};
    const auto whole = plan_whole_columns(columns, chunk_size, shape.group_channels, device);
    static_cast<ColumnPlan&>(*this) =
        whole ? *whole : plan_columns(columns, chunk_size, kInterleavedBlocks * device.multiprocessors);
    has_whole_sets = whole.has_value();
    team_lanes = next_power_of_two(std::min<int64_t>(parts * shape.group_channels, kWarpSize));
  }

  LIGHTOP_HOST_DEVICE int teams() const { return kColumnThreads / team_lanes; }

  bool has_whole_sets;
  int team_lanes;
};

inline int64_t most_interleaved_parts(const ChannelShape& shape, const Launch& launch) {
  return most_over_chunk_sizes(shape.channels,
                               [&](int size) { return InterleavedPlan(shape, size, device_of(launch)).parts; });
}

// One lane of a team that merges a set.
struct Merger {
  int64_t set;
  int lane;
  bool has_set;

  LIGHTOP_DEVICE bool is_recorder() const { return has_set && lane == 0; }

  // Calls body(part, member) for this lane's share of the set's records, where `member` counts the set's channels.
  template <class Body>
  LIGHTOP_DEVICE void for_each_record(const ChannelShape& shape, const InterleavedPlan& plan, Body body) const {
    const int64_t count = has_set ? plan.parts * shape.group_channels : 0;
#pragma unroll 4
    for (int64_t i = lane; i < count; i += plan.team_lanes) {
      const int64_t part = plan.parts == 1 ? 0 : i / shape.group_channels;
      body(part, i - part * shape.group_channels);
    }
  }
};

// Calls body(merger) equally often in all threads, so that it may shuffle.
template <class Body>
LIGHTOP_DEVICE void for_each_merger(const InterleavedPlan& plan, int64_t first_set, int64_t end_set, Body body) {
  const int team = threadIdx.x / plan.team_lanes, lane = threadIdx.x % plan.team_lanes;
#pragma unroll 1
  for (int64_t first = first_set; first < end_set; first += plan.teams())
    body(Merger{first + team, lane, first + team < end_set});
}

// Merges the sets of a block that has whole ones, and lets it see the results.
template <class Body>
LIGHTOP_DEVICE void merge_own_sets(const ChannelShape& shape, const InterleavedPlan& plan, const ColumnWalk& walk,
                                   Body body) {
  const int64_t end = min(walk.slab_start + plan.lanes * plan.chunk_size, plan.columns());
  __syncthreads();
  for_each_merger(plan, walk.slab_start / shape.group_channels, end / shape.group_channels, body);
  __syncthreads();
}

// Merges all sets, in a launch of merging_grid.
template <class Body>
LIGHTOP_DEVICE void merge_all_sets(const ChannelShape& shape, const InterleavedPlan& plan, Body body) {
  for_each_block_task(ceil_div(shape.sets(), plan.teams()), [&](int64_t task) {
    for_each_merger(plan, task * plan.teams(), min((task + 1) * plan.teams(), shape.sets()), body);
  });
}

inline Grid merging_grid(const ChannelShape& shape, const InterleavedPlan& plan) {
  return task_grid(ceil_div(shape.sets(), plan.teams()), kColumnThreads);
}

// Calls body(i, set) for each of a thread's columns.
template <int kSize, class Body>
LIGHTOP_DEVICE void for_each_column_set(const ChannelShape& shape, const ColumnWalk& walk, Body body) {
  if (!walk.has_columns) return;
  int64_t set = walk.flat_column / shape.group_channels, member = walk.flat_column - set * shape.group_channels;
  unrolled<kSize>([&](int i) {
    body(i, set);
    if (++member == shape.group_channels) member = 0, ++set;
  });
}

// statistics(set) gives a mean and an rstd.
template <int kSize, class Statistics>
LIGHTOP_DEVICE Affine<kSize> affine_of(const ChannelNorm& p, const ColumnWalk& walk, Statistics statistics) {
  const ElementSet elements = walk.has_columns ? kAllElements<kSize> : 0;
  const RawChunk<kSize> weight = p.weight.load<kSize, true>(walk.column, elements),
                        bias = p.bias.load<kSize, true>(walk.column, elements);
  Affine<kSize> affine{};
  for_each_column_set<kSize>(p.shape, walk, [&](int i, int64_t set) {
    const float2 own = statistics(set);
    affine.mean[i] = own.x, affine.gain[i] = own.y;
  });
  multiply(affine.gain, p.weight.unpack_or(1, weight));
  affine.bias = p.bias.unpack_or(0, bias);
  return affine;
}

}  // namespace lightop::gpu
