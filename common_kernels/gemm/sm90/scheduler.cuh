// One warp of each block works out its tiles, ahead of the others. So no role waits for a division, for a group's
// extent or for the rows that it is to gather.
#pragma once

#include "gemm/sm90/ring.cuh"

namespace lightop::gemm::gpu {

// A block's part of a tile, or of some of a tile's steps.
struct alignas(16) Work {
  static constexpr int kEnd = -1;

  int steps;
  int rows;  // not above kTileRows, and not positive where the cluster's tile ends before this block's part
  // The sums of this many pieces are added to the tile's. With kGives, its own are handed over instead.
  static constexpr int kGives = -1;
  int pieces, first_piece;
  int group, first_row, first_column;
  int first_depth, end_depth;
  int panels;  // of B that it multiplies by, from two up. With an epilogue it is even
};

// Each reader is a warp, which copies what it needs and moves on.
class WorkQueue {
 public:
  static constexpr int kDepth = 2;

  struct Shared {
    LIGHTOP_DEVICE void init(int readers) {
      unrolled<kDepth>([&](int i) { full[i].init(kWarpSize), empty[i].init(readers * kWarpSize); });
    }

    Work works[kDepth];
    int sources[kDepth][kTileRows];  // for the first positions that are gathered; the last of them repeats
    sm90::Barrier full[kDepth], empty[kDepth];
  };

  LIGHTOP_DEVICE explicit WorkQueue(Shared& shared) : shared_(shared) {}

  LIGHTOP_DEVICE void await_room() const { shared_.empty[index()].wait(phase() ^ 1); }

  LIGHTOP_DEVICE void push(const Work& work, const Groups& groups) {
    await_room();
    if (groups.gathers) {
      const bool by_rows = groups.axis == Groups::kRows;
      const int first = by_rows ? work.first_row : work.first_depth;
      const int count = by_rows ? work.rows : work.end_depth - first;
      int sources[kTileRows / kWarpSize];
      unrolled<kTileRows / kWarpSize>([&](int i) {
        const int at = i * kWarpSize + lane_id();
        sources[i] = count > 0 ? groups.sources[first + min(at, count - 1)] : 0;
      });
      unrolled<kTileRows / kWarpSize>([&](int i) { shared_.sources[index()][i * kWarpSize + lane_id()] = sources[i]; });
    }
    if (lane_id() == 0) shared_.works[index()] = work;
    arrive(shared_.full[index()]);
  }

  // `read` gets the sources.
  template <class Read>
  LIGHTOP_DEVICE Work pop(Read read) {
    shared_.full[index()].wait(phase());
    const Work work = shared_.works[index()];
    read(shared_.sources[index()]);
    arrive(shared_.empty[index()]);
    return work;
  }
  LIGHTOP_DEVICE Work pop() {
    return pop([](const int*) {});
  }

 private:
  LIGHTOP_DEVICE int index() const { return turn_ % kDepth; }
  LIGHTOP_DEVICE int phase() const { return turn_ / kDepth % 2; }
  LIGHTOP_DEVICE void arrive(sm90::Barrier& barrier) {
    arrive_with_warp(barrier);
    ++turn_;
  }

  Shared& shared_;
  unsigned turn_ = 0;
};

class Scheduler {
 public:
  LIGHTOP_DEVICE Scheduler(const Plan& plan, int cluster_size, WorkQueue::Shared& queue)
      : plan_(plan), queue_(queue), cluster_size_(cluster_size) {}

  // With `tickets`, which begins at zero, a block takes the first tile that none has taken. No result depends on which.
  LIGHTOP_DEVICE void run(int* tickets) {
    const int cluster = blockIdx.x / cluster_size_ - plan_.first_cluster;
    Work work;
#pragma unroll 1
    for (int tile = cluster; find(tile, work);) {
      queue_.push(work, plan_.groups);
      if (tickets) {
        queue_.await_room();
        tile = __shfl_sync(kWholeWarp, lane_id() == 0 ? atomicAdd(tickets, 1) : 0, 0);
      }
      tile += plan_.share.clusters;
    }
    if (plan_.share.tail.tiles > 0) push_tail(cluster);
    queue_.push({Work::kEnd}, {});
  }

 private:
  LIGHTOP_DEVICE int tile_rows() const { return kTileRows * cluster_size_; }
  LIGHTOP_DEVICE int whole_tiles() const { return plan_.tiles_down * plan_.tiles_across - plan_.share.tail.tiles; }

  // The `tile`-th of a matrix of `rows`, with all its steps.
  LIGHTOP_DEVICE Work place(int tile, int rows) const {
    const int band_tiles = plan_.band_tiles, band = tile / (band_tiles * plan_.tiles_across);
    const int height = min(band_tiles, ceil_div(rows, tile_rows()) - band * band_tiles);
    const int within = tile - band * band_tiles * plan_.tiles_across;
    Work work{plan_.steps};
    work.first_row = (band * band_tiles + within % height) * tile_rows() + blockIdx.x % cluster_size_ * kTileRows;
    work.rows = min(rows - work.first_row, kTileRows),
    work.first_column = within / height * plan_.share.panels * kPanel;
    const int needed = plan_.is_paired ? kMostPanels : ceil_div(plan_.columns - work.first_column, kPanel);
    work.panels = plan_.result || needed <= 2 ? min(max(needed, 2), plan_.share.panels) : kMostPanels;
    return work;
  }

  LIGHTOP_DEVICE bool find(int tile, Work& work) {
    const Groups& groups = plan_.groups;
    int rows = plan_.rows, group = 0;
    if (groups.axis == Groups::kNone) {
      if (tile >= whole_tiles()) return false;
    } else if (groups.axis == Groups::kRows) {
      if (!advance_to(tile)) return false;
      group = group_, tile -= first_tile_, rows = groups.starts[group + 1] - groups.starts[group];
    } else {
      group = tile / whole_tiles(), tile %= whole_tiles();
      if (group >= groups.count) return false;
    }
    work = place(tile, rows);
    work.group = group;
    if (groups.axis == Groups::kRows) work.first_row += groups.starts[group];
    if (groups.axis == Groups::kDepth) {
      work.first_depth = groups.starts[group], work.end_depth = groups.starts[group + 1];
      work.steps = ceil_div(work.end_depth - work.first_depth, kPanel);
    }
    return true;
  }

  // Moves on to the run of rows that has this tile. The lanes look at a group each.
  LIGHTOP_DEVICE bool advance_to(int tile) {
    const Groups& groups = plan_.groups;
#pragma unroll 1
    while (group_ < groups.count) {
      const int own = group_ + lane_id();
      const int rows = own < groups.count ? groups.starts[own + 1] - groups.starts[own] : 0;
      int end = ceil_div(rows, tile_rows()) * plan_.tiles_across;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int before = __shfl_up_sync(kWholeWarp, end, distance);
        if (lane_id() >= distance) end += before;
      }
      const int passed = __popc(__ballot_sync(kWholeWarp, first_tile_ + end <= tile));
      if (passed > 0) group_ += passed, first_tile_ += __shfl_sync(kWholeWarp, end, passed - 1);
      if (passed < kWarpSize) return true;
    }
    return false;
  }

  // Helpers come first in the grid and wait for nobody, so the kernel ends even if its blocks do not all run at once.
  // The piece that helper h takes of the tail's tile t has the number h + t, which no other has.
  LIGHTOP_DEVICE void push_tail(int cluster) {
    const Tail& tail = plan_.share.tail;
    const int owned_steps = plan_.steps - tail.helped_steps;
    const bool helps = cluster < tail.helpers;
    if (cluster >= tail.helpers + tail.tiles) return;
    int at = helps ? cluster * tail.helper_steps : (cluster - tail.helpers) * tail.helped_steps;
    const int end = helps ? min(at + tail.helper_steps, tail.tiles * tail.helped_steps) : at + tail.helped_steps;
#pragma unroll 1
    while (at < end) {
      const int tile = at / tail.helped_steps, helper = at / tail.helper_steps;
      const int stop = min(end, (tile + 1) * tail.helped_steps);
      Work work = place(whole_tiles() + tile, plan_.rows);
      work.first_piece = plan_.first_cluster + helper + tile;
      work.pieces = helps ? Work::kGives : (end - 1) / tail.helper_steps - helper + 1;
      work.first_depth = helps ? (owned_steps + at - tile * tail.helped_steps) * kPanel : 0;
      work.steps = helps ? stop - at : owned_steps;
      queue_.push(work, {});
      at = stop;
    }
  }

  const Plan& plan_;
  WorkQueue queue_;
  int cluster_size_;
  int group_ = 0, first_tile_ = 0;  // of that group
};

}  // namespace lightop::gemm::gpu
