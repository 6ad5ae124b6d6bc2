// How a grid shares out a channel norm in interleaved order.
//
// A thread walks down its columns (gpu/column_plan.h), with their parameters and sums in registers, and each
// block leaves a record for each of its columns. Each set's records are then merged. If a block has whole sets it
// does that itself, between its two sweeps. Otherwise the three steps are three launches.
#pragma once

#include "channel_norm/gpu/elements.cuh"
#include "gpu/block_reducer.cuh"
#include "gpu/column_walk.cuh"

namespace lightop::channel_norm::gpu {

constexpr int kInterleavedBlocks = 2;  // on a multiprocessor, at 128 registers

// It carries each column's parameters to the threads, and their sums back.
template <int kSize>
using ChannelBoard = ColumnBoard<kSize, 3>;

inline ColumnShape as_columns(const ChannelShape& shape) {
  return {shape.samples, shape.line_size / columns_per_channel(shape), shape.channels * columns_per_channel(shape)};
}

struct InterleavedPlan : ColumnPlan {
  InterleavedPlan(const ChannelShape& shape, int chunk_size, const DeviceInfo& device)
      : channel_width(columns_per_channel(shape)), set_width(shape.group_channels * channel_width) {
    const auto whole = plan_whole_columns(as_columns(shape), chunk_size, set_width, device);
    static_cast<ColumnPlan&>(*this) =
        whole ? *whole : plan_columns(as_columns(shape), chunk_size, kInterleavedBlocks * device.multiprocessors);
    has_whole_sets = whole.has_value();
    constexpr int kRecordsPerLane = 4;
    merging_lanes = next_power_of_two(
        has_whole_sets ? std::min<int64_t>(set_width, kWarpSize)
                       : std::clamp<int64_t>(parts * set_width / kRecordsPerLane, kWarpSize, kMaxReducedThreads));
  }

  LIGHTOP_DEVICE int64_t channel_of(int64_t flat_column) const {
    return channel_width.divide(by_width.divide(flat_column).remainder).quotient;
  }

  Divisor channel_width, set_width;  // in columns
  bool has_whole_sets;
  int merging_lanes;  // for each set
};

// Records are [parts, columns].
template <class Record>
struct InterleavedRecords {
  template <class Problem>
  InterleavedRecords(const Problem& p, Launch& launch) {
    const ColumnShape columns = as_columns(p.shape);
    if (!p.needs_sums()) return;
    most_parts = most_over_chunk_sizes(
        columns.width, [&](int size) { return InterleavedPlan(p.shape, size, device_of(launch)).parts; });
    data = launch.take<Record>(most_parts * columns.batches * columns.width);
  }

  Record* data = nullptr;
  int64_t most_parts = 0;
};

// One of the lanes that merge a set: part of a warp, or with kWholeBlock a block.
template <bool kWholeBlock>
struct Merger {
  const InterleavedPlan& plan;
  int64_t set;
  int lane;
  bool has_set;

  LIGHTOP_DEVICE bool is_recorder() const { return has_set && lane == 0; }

  // Calls body(record) for this lane's share of the set's records.
  template <class Record, class Body>
  LIGHTOP_DEVICE void for_each_record(const Record* records, Body body) const {
    constexpr int kInFlight = kWholeBlock ? 4 : 1;
    const int64_t count = has_set ? plan.parts * plan.set_width : 0;
#pragma unroll 1
    for (int64_t first = lane; first < count; first += kInFlight * plan.merging_lanes) {
      Record loaded[kInFlight] = {};
      unrolled<kInFlight>([&](int i) {
        const int64_t index = first + i * plan.merging_lanes;
        const Divisor::Result at = kWholeBlock ? plan.set_width.divide(index) : Divisor::Result{0, index};
        if (index < count) loaded[i] = records[at.quotient * plan.columns() + set * plan.set_width + at.remainder];
      });
      unrolled<kInFlight>([&](int i) { body(loaded[i]); });
    }
  }

  LIGHTOP_DEVICE void sum(float& a, float& b) const {
    kWholeBlock ? sum_over_block(a, b) : sum_over_lanes(plan.merging_lanes, a, b);
  }
};

// Merges the sets of a block that has whole ones. It calls body(merger) equally often in all threads.
template <class Body>
LIGHTOP_DEVICE void merge_own_sets(const InterleavedPlan& plan, const ColumnWalk& walk, Body body) {
  const int64_t end = plan.set_width.divide(min(walk.slab_start + plan.slab_width(), plan.columns())).quotient;
  const int shift = __ffs(plan.merging_lanes) - 1, team = threadIdx.x >> shift,
            lane = threadIdx.x & plan.merging_lanes - 1;
#pragma unroll 1
  for (int64_t first = plan.set_width.divide(walk.slab_start).quotient; first < end; first += kColumnThreads >> shift) {
    body(Merger<false>{plan, first + team, lane, first + team < end});
  }
}

// Merges all sets, in a launch of its own.
template <class Body>
LIGHTOP_DEVICE void merge_all_sets(const ChannelShape& shape, const InterleavedPlan& plan, Body body) {
  for_each_block_task(shape.sets(),
                      [&](int64_t set) { body(Merger<true>{plan, set, static_cast<int>(threadIdx.x), true}); });
}

// Gives each thread its columns' affine maps. statistics(set, flat_column) gives a mean and an rstd.
template <int kSize, class Statistics>
LIGHTOP_DEVICE Affine<kSize> affine_of(const ChannelNorm& p, const InterleavedPlan& plan, const ColumnWalk& walk,
                                       ChannelBoard<kSize>& board, Statistics statistics) {
  walk.for_each_slab_column([&](int index, int64_t flat_column) {
    const int64_t channel = plan.channel_of(flat_column);
    const RawChunk<1> weight = p.weight.load_one(channel), bias = p.bias.load_one(channel);
    const float2 own = statistics(plan.set_width.divide(flat_column).quotient, flat_column);
    board.planes[0][index] = own.x;
    board.planes[1][index] = own.y * p.weight.value(weight, 1);
    board.planes[2][index] = p.bias.value(bias);
  });
  return {board.chunk(0, walk.lane), board.chunk(1, walk.lane), board.chunk(2, walk.lane)};
}

template <auto kSweep, auto kMerge, class Problem, class Scratch>
void enqueue_interleaved(const Problem& p, const InterleavedPlan& plan, int ahead, const Scratch& scratch,
                         const Launch& launch) {
  const int room = device_of(launch).shared_bytes_for(kInterleavedBlocks) - sizeof(ChannelBoard<kChunkSizes[0]>);
  auto sweep = [&](Phases phases) {
    const QueuePlan queue(plan.chunk_size, kColumnThreads, input_count(p, phases), plan.most_steps(), ahead,
                          phases == Phases::kBoth ? room : 0);
    enqueue<kSweep>(grid_for(plan, queue.bytes), launch, p, plan, queue, scratch, phases);
  };
  if (!p.needs_sums()) return sweep(Phases::kApply);
  if (plan.has_whole_sets) return sweep(Phases::kBoth);
  sweep(Phases::kMeasure);
  enqueue<kMerge>(task_grid(p.shape.sets(), plan.merging_lanes), launch, p, plan, scratch);
  if (!p.frozen) sweep(Phases::kApply);
}

}  // namespace lightop::channel_norm::gpu
