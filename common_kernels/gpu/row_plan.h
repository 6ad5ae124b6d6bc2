// How a persistent grid shares out rows that fit in registers.
//
// One block lives on each multiprocessor. Its threads form groups, and a group takes one row at a time:
// a few lanes for a short row, several warps for a longer one, or warps from each block of a cluster.
// threadIdx.x runs along the row and threadIdx.y over the groups; blockIdx.x and .y do so for clusters.
#pragma once

#include <optional>

#include "gpu/device.h"
#include "runtime/portable.h"

namespace lightop::gpu {

constexpr int kMaxStages = 4;
constexpr int kMaxBlockWarps = 16;

// A thread's share of a row. A kernel offers a few sizes, so that few lanes are idle at any width.
struct RowShare {
  int elements;
  int chunk_size;
  int max_threads;  // as many as the register file holds

  LIGHTOP_HOST_DEVICE constexpr int chunks() const { return elements / chunk_size; }
  // In a stage of the prefetch ring, a thread has 16 bytes for each chunk and 8 for the row's scalars.
  LIGHTOP_HOST_DEVICE constexpr int tensor_bytes() const { return 16 * chunks() * max_threads; }
  LIGHTOP_HOST_DEVICE constexpr int scalar_bytes() const { return 8 * max_threads; }
};

// The one share of the builds that take any dtypes, where four float32 make a 16-byte access.
constexpr RowShare kMixedShare{16, 4, 512};

// The threads that share a row.
struct RowTeam {
  // At most what a RowReducer takes of shared memory.
  static constexpr int kSharedBytes = 5 * 1024;

  // `threads`, in each block, is rounded up to a power of two or to whole warps.
  static RowTeam of(int threads, int cluster_size);

  int group_threads;  // in one block
  int cluster_size;
  int row_threads;    // group_threads * cluster_size
  int row_warps;      // 0 for a row that is part of a warp
  int merging_lanes;  // that add up the warps' totals: a power of two
};

struct RowPlan : RowTeam {
  RowShare share;
  int rows, width;
  int share_index;  // among those offered
  int groups;       // in one block
  int clusters;
  int row_step;     // between one group's rows
  int whole_steps;  // rows / row_step
  int extra_rows;   // rows % row_step
  // Column sums leave a partial row for each block if it can add up its groups, else for each group.
  bool merges_groups;
  int partial_rows;
  int stages;
  int stage_bytes;
  int ring_bytes;  // stages * stage_bytes

  bool ragged() const { return width % share.chunk_size != 0; }
};

struct RowTraffic {
  // What a stage of the prefetch ring holds for each row.
  int tensors;
  bool scalars;
  bool parameters = true;       // that each thread loads first, for its columns
  bool is_issue_bound = false;  // so much that idle lanes cost more than wasted sectors
};

// The plan that should be fastest, with any of the shares. Nothing, if such rows do not fit on this device.
std::optional<RowPlan> plan_rows(int64_t rows, int64_t width, const RowShare* shares, int share_count,
                                 RowTraffic traffic, const DeviceInfo& device);

}  // namespace lightop::gpu
