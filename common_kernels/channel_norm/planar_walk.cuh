// How a grid shares out a channel norm in planar order.
//
// A block takes one set or, if sets are few and large, one part of it. Its threads form teams of up to a warp. A
// team takes a segment of one line at a time, and so holds one channel's parameters and sums in registers.
#pragma once

#include <numeric>

#include "channel_norm/elements.cuh"
#include "gpu/block_reducer.cuh"
#include "gpu/launch.cuh"

namespace lightop::gpu {

constexpr int kPlanarBlocks = 2;  // on a multiprocessor, at 128 registers

struct PlanarPlan {
  PlanarPlan(const ChannelShape& shape, int chunk_size, const DeviceInfo& device)
      : chunk_size(chunk_size), plane_chunks(shape.plane_size / chunk_size), line_chunks(shape.planes * plane_chunks) {
    // A short set takes less time than a second launch would. A longer one is still in L2 for its second sweep.
    constexpr int64_t kFewestSteps = 4, kShortSet = 8 * kMaxReducedThreads, kCachedSet = 64 * kMaxReducedThreads,
                      kWaves = 6;
    const int64_t set_chunks = shape.group_channels * line_chunks;
    const bool stays_whole = set_chunks <= (shape.sets() < 2 * device.multiprocessors ? kShortSet : kCachedSet);
    const int64_t wanted = ceil_div(int64_t{kWaves} * kPlanarBlocks * device.multiprocessors, shape.sets());
    parts = stays_whole ? 1 : std::min(wanted, set_chunks / (kFewestSteps * kMaxReducedThreads));

    team_lanes = next_power_of_two(std::min<int64_t>(line_chunks, kWarpSize));
    // Segments that share out evenly among the teams, unless that would make them too short.
    const int64_t most_teams = parts * kMaxReducedThreads / team_lanes;
    const int64_t even = most_teams / std::gcd(most_teams, shape.group_channels);
    segment_chunks =
        round_up(ceil_div(line_chunks, std::min(even, ceil_div(line_chunks, kFewestSteps * team_lanes))), team_lanes);
    segments = ceil_div(line_chunks, segment_chunks);
    threads = std::min<int64_t>(round_up(ceil_div(shape.group_channels * segments, parts) * team_lanes, kWarpSize),
                                kMaxReducedThreads);
    planes_per_step = team_lanes / plane_chunks, chunks_per_step = team_lanes % plane_chunks;
  }

  Grid grid(const ChannelShape& shape) const { return task_grid(shape.sets() * parts, threads); }

  int chunk_size, threads, team_lanes, parts;
  int64_t plane_chunks, line_chunks, segment_chunks, segments;
  int planes_per_step, chunks_per_step;  // that a lane moves on by
};

// One lane's share of a segment.
struct Segment {
  int64_t channel, index;  // in its line
  int64_t first_row, first_chunk, end_chunk;
  bool exists;
};

class PlanarWalk {
 public:
  LIGHTOP_DEVICE PlanarWalk(const ChannelShape& shape, const PlanarPlan& plan, int64_t task)
      : set(plan.parts == 1 ? task : task / plan.parts),
        sample(set / shape.groups),
        part(task - set * plan.parts),
        shape_(shape),
        plan_(plan) {}

  // Calls body(segment) equally often in all threads, so that it may shuffle.
  template <class Body>
  LIGHTOP_DEVICE void for_each_segment(Order order, Body body) const {
    const int shift = __ffs(plan_.team_lanes) - 1, teams = blockDim.x >> shift, spacing = plan_.parts * teams;
    const int64_t count = shape_.group_channels * plan_.segments,
                  rounds = count <= spacing ? 1 : ceil_div(count, spacing);
#pragma unroll 1
    for (int64_t round = 0; round < rounds; ++round) {
      const int64_t item =
          (order == Order::kAscending ? round : rounds - 1 - round) * spacing + part * teams + (threadIdx.x >> shift);
      const bool exists = item < count;
      const int64_t line = !exists               ? 0
                           : plan_.segments == 1 ? item
                                                 : item / plan_.segments,
                    index = item - line * plan_.segments;
      const int64_t channel = (set - sample * shape_.groups) * shape_.group_channels + line,
                    start = index * plan_.segment_chunks;
      body(Segment{channel, index, sample * shape_.planes * shape_.channels + channel,
                   start + (threadIdx.x & plan_.team_lanes - 1),
                   exists ? min(start + plan_.segment_chunks, plan_.line_chunks) : 0, exists});
    }
  }

  // Calls work(spot, load(spot)) for each of this lane's chunks, with kInFlight loads ahead of their use.
  template <int kInFlight, class Load, class Work>
  LIGHTOP_DEVICE void for_each_chunk(const Segment& segment, Load load, Work work) const {
    const int64_t plane = shape_.planes == 1 ? 0 : segment.first_chunk / plan_.plane_chunks;
    // Spots count from the start of the tensor, as if it were one row.
    const int64_t gap = (shape_.channels - 1) * shape_.plane_size;
    const int64_t step = plan_.team_lanes * plan_.chunk_size + plan_.planes_per_step * gap;
    int64_t in_plane = segment.first_chunk - plane * plan_.plane_chunks;
    int64_t column = (segment.first_row * plan_.plane_chunks + segment.first_chunk) * plan_.chunk_size + plane * gap;
#pragma unroll 1
    for (int64_t left = segment.end_chunk - segment.first_chunk; left > 0; left -= kInFlight * plan_.team_lanes) {
      int64_t columns[kInFlight];
      decltype(load(Spot{})) loaded[kInFlight];
      unrolled<kInFlight>([&](int i) {
        columns[i] = column;
        if (i * plan_.team_lanes < left) loaded[i] = load(Spot{0, column});
        column += step, in_plane += plan_.chunks_per_step;
        if (in_plane >= plan_.plane_chunks) in_plane -= plan_.plane_chunks, column += gap;
      });
      unrolled<kInFlight>([&](int i) {
        if (i * plan_.team_lanes < left) work(Spot{0, columns[i]}, loaded[i]);
      });
    }
  }

  // Calls body(record) for this thread's share of the set's records.
  template <class Record, class Body>
  LIGHTOP_DEVICE void for_each_record(const Record* records, Body body) const {
    for (int i = threadIdx.x; i < plan_.parts; i += blockDim.x) body(records[set * plan_.parts + i]);
  }

  LIGHTOP_DEVICE bool is_recorder() const { return part == 0 && threadIdx.x == 0; }

  int64_t set, sample;
  int part;

 private:
  const ChannelShape& shape_;
  const PlanarPlan& plan_;
};

template <int kSize>
LIGHTOP_DEVICE Affine<kSize> affine_of(const ChannelNorm& p, const Segment& segment, float2 statistics) {
  return {filled<kSize>(statistics.x), filled<kSize>(statistics.y * p.weight.at(segment.channel, 1)),
          filled<kSize>(p.bias.at(segment.channel))};
}

// Room for each part's record, if there is more than one part.
template <class Record>
Record* take_planar_records(const ChannelShape& shape, Launch& launch) {
  const int64_t parts = most_over_chunk_sizes(
      shape.plane_size, [&](int size) { return PlanarPlan(shape, size, device_of(launch)).parts; });
  return launch.take<Record>(parts > 1 ? shape.sets() * parts : 0);
}

}  // namespace lightop::gpu
