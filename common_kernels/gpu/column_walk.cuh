// One thread's place in a ColumnPlan.
#pragma once

#include "gpu/chunk.cuh"
#include "gpu/column_plan.h"
#include "gpu/launch.cuh"

namespace lightop::gpu {

class ColumnWalk {
 public:
  LIGHTOP_DEVICE ColumnWalk(const ColumnPlan& plan, int64_t task)
      : part(plan.parts == 1 ? 0 : task / plan.slabs),
        level(threadIdx.x / plan.lanes),
        slab_start((task - part * plan.slabs) * plan.lanes * plan.chunk_size),
        flat_column(slab_start + (threadIdx.x - level * plan.lanes) * plan.chunk_size),
        batch(plan.batches == 1 ? 0 : flat_column / plan.width),
        column(flat_column - batch * plan.width),
        has_columns(level < plan.depth && flat_column < plan.columns()),
        plan_(plan) {}

  // One thread for each chunk of columns in each part.
  LIGHTOP_DEVICE bool is_leader() const { return has_columns && level == 0; }

  // Calls work(row, load(row)) for each of this thread's rows, with kInFlight loads ahead of their use. Rows
  // are counted through all batches.
  template <int kInFlight, Order kOrder = Order::kAscending, class Load, class Work>
  LIGHTOP_DEVICE void for_each_row(Load load, Work work) const {
    const int first = part * plan_.depth + level, spacing = plan_.parts * plan_.depth;
    int64_t left = has_columns ? plan_.rows - first : 0, row = batch * plan_.rows + first;
    if (kOrder == Order::kDescending && left > 0) row += (left - 1) / spacing * spacing;
    const int step = kOrder == Order::kDescending ? -spacing : spacing;
#pragma unroll 1
    for (; left > 0; left -= kInFlight * spacing, row += kInFlight * step) {
      decltype(load(row)) loaded[kInFlight];
      unrolled<kInFlight>([&](int i) {
        if (i * spacing < left) loaded[i] = load(row + i * step);
      });
      unrolled<kInFlight>([&](int i) {
        if (i * spacing < left) work(row + i * step, loaded[i]);
      });
    }
  }

  // Merges the states of the threads that share columns, in a fixed order, and gives each the result. The whole
  // block must call it. A State is made of floats, and has merge(other).
  template <class State>
  LIGHTOP_DEVICE State reduce_down(State state) const {
    constexpr int kWords = sizeof(State) / sizeof(float);
    __shared__ float states[kWords][kColumnThreads];
    auto post = [&] {
      unrolled<kWords>([&](int i) { states[i][threadIdx.x] = reinterpret_cast<const float*>(&state)[i]; });
    };
    auto read = [&](int thread) {
      State other;
      unrolled<kWords>([&](int i) { reinterpret_cast<float*>(&other)[i] = states[i][thread]; });
      return other;
    };
    __syncthreads();  // for the readers of an earlier call
#pragma unroll 1
    for (int levels = plan_.depth; levels > 1;) {
      const int kept = (levels + 1) / 2;
      if (level >= kept && level < levels) post();
      __syncthreads();
      if (level + kept < levels) state.merge(read(threadIdx.x + kept * plan_.lanes));
      levels = kept;
    }
    if (level == 0) post();
    __syncthreads();
    return read(threadIdx.x - level * plan_.lanes);
  }

  int part, level;
  int64_t slab_start, flat_column;  // among the columns of all batches
  int64_t batch, column;
  bool has_columns;

 private:
  const ColumnPlan& plan_;
};

// A State for reduce_down: some sums for each column.
template <int kSize, int kCount = 1>
struct ColumnTotals {
  Chunk<kSize> sums[kCount];

  LIGHTOP_DEVICE void merge(const ColumnTotals& other) {
    unrolled<kCount>([&](int i) { add(sums[i], other.sums[i]); });
  }
};

template <class Body>
LIGHTOP_DEVICE void for_each_walk(const ColumnPlan& plan, Body body) {
  for_each_block_task(plan.tasks(), [&](int64_t task) { body(ColumnWalk(plan, task)); });
}

inline Grid grid_for(const ColumnPlan& plan) { return task_grid(plan.tasks(), kColumnThreads); }

}  // namespace lightop::gpu
