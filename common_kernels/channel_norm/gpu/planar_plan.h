// How a grid shares out a channel norm in planar order.
//
// A thread keeps to one channel of one set, and so holds its parameters and sums in registers. Where it can, a block
// or a cluster takes a whole set and keeps it in shared memory between its two sweeps, so that memory is read once.
// Larger sets are cut into parts, and the sweeps are two launches.
//
// A plane that is no whole number of chunks is swept by the aligned chunks inside it, and its first few lanes add the
// single elements at its edges.
#pragma once

#include "channel_norm/problem.h"
#include "gpu/row_plan.h"
#include "runtime/divisor.h"

namespace lightop::channel_norm::gpu {

using namespace lightop::gpu;

constexpr int kPlanarThreads = 512;  // at most, in a block
constexpr int kPlanarBlocks = 2;     // of that size on a multiprocessor, at 64 registers

struct PlanarPlan {
  // Each element of an edge needs a lane.
  static bool can_take(int64_t plane_size, int chunk_size) {
    return plane_size % chunk_size == 0 || plane_size >= 2 * chunk_size * chunk_size;
  }

  // Without `reduces`, nothing is gained by keeping a set together.
  PlanarPlan(const ChannelShape& shape, int chunk_size, int tensors, bool reduces, const DeviceInfo& device);

  // A line's lanes leave a partial row for each segment, which is a warp or less.
  int64_t segments() const { return line_lanes / segment_lanes; }
  int most_steps() const { return whole_steps + (extra_lanes > 0); }

  int chunk_size;
  bool has_edges;
  RowTeam team;
  Divisor parts, groups;

  // A line's lanes stand `across` a plane and `down` the planes. They cover one of the two, and step along the other.
  Divisor line_lanes, across;
  int64_t down, stride;  // in elements
  bool steps_down;
  int segment_lanes, whole_steps;
  int64_t extra_lanes;  // the first so many, in the direction of the steps, take one more
};

}  // namespace lightop::channel_norm::gpu
