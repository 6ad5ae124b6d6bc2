// One thread's place in a ColumnPlan.
#pragma once

#include "gpu/column_plan.h"
#include "gpu/launch.cuh"
#include "gpu/strand.cuh"

namespace lightop::gpu {

// Shared memory with kCount floats for each element of each thread's chunk.
//
// Threads pin chunks to it, and then one thread takes each column. Whatever is done for a column thus needs
// one copy of its code, and coalesced loads and stores.
template <int kSize, int kCount>
struct alignas(16) ColumnBoard {
  float planes[kCount][kColumnThreads * kSize];

  // The whole block must call it.
  template <int kPinned>
  LIGHTOP_DEVICE void pin(const Chunk<kSize> (&chunks)[kPinned]) {
    __syncthreads();  // for the readers of what was there
    unrolled<kPinned>([&](int i) {
      store_whole(reinterpret_cast<char*>(planes[i] + threadIdx.x * kSize), LIGHTOP_FLOAT32,
                  pack(chunks[i], LIGHTOP_FLOAT32));
    });
  }
  LIGHTOP_DEVICE Chunk<kSize> chunk(int plane, int lane) const {
    return load_floats<kSize>(planes[plane] + lane * kSize);
  }
};

class ColumnWalk {
 public:
  LIGHTOP_DEVICE ColumnWalk(const ColumnPlan& plan, int64_t task) : plan_(plan) {
    const auto [own_part, slab] = plan.slabs.divide(task);
    part = own_part, slab_start = slab * plan.slab_width();
    level = threadIdx.x / plan.lanes, lane = threadIdx.x - level * plan.lanes;
    flat_column = slab_start + lane * plan.chunk_size;
    const auto [own_batch, own_column] = plan.by_width.divide(flat_column);
    batch = own_batch, column = own_column;
    has_columns = level < plan.depth && flat_column < plan.columns();
  }

  // One thread for each chunk of columns in each part.
  LIGHTOP_DEVICE bool is_leader() const { return has_columns && level == 0; }

  LIGHTOP_DEVICE int steps_of(int some_level) const {
    return plan_.whole_steps + (part * plan_.depth + some_level < plan_.extra_rows);
  }
  // Each layout is given by the spacing of its rows, which are counted through all batches.
  template <class... Spacings>
  LIGHTOP_DEVICE Strand<sizeof...(Spacings)> strand(Spacings... spacings) const {
    const int64_t row = batch * plan_.rows + part * plan_.depth + level, rows_apart = plan_.parts * plan_.depth;
    return {{row * spacings + column...}, {rows_apart * spacings...}, has_columns ? steps_of(level) : 0};
  }

  // Calls body(index, flat_column) for this thread's share of the slab's columns, between two barriers. The whole
  // block must call it.
  template <class Body>
  LIGHTOP_DEVICE void for_each_slab_column(Body body) const {
    const int count = min(int64_t{plan_.slab_width()}, plan_.columns() - slab_start);
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < count; index += kColumnThreads) body(index, slab_start + index);
    __syncthreads();
  }

  // Calls body(level, place) with the place on a board of each level's element in a column of the slab.
  template <class Body>
  LIGHTOP_DEVICE void for_each_level(int index, Body body) const {
#pragma unroll 4
    for (int each = 0; each < plan_.depth; ++each) body(each, index + each * plan_.slab_width());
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
    return read(lane);
  }

  int part, level, lane;
  int64_t slab_start, flat_column;  // among the columns of all batches
  int64_t batch, column;
  bool has_columns;

 private:
  const ColumnPlan& plan_;
};

// A State for reduce_down: a sum for each column.
template <int kSize>
struct ColumnTotals {
  Chunk<kSize> sums;

  LIGHTOP_DEVICE void merge(const ColumnTotals& other) { add(sums, other.sums); }
};

template <class Body>
LIGHTOP_DEVICE void for_each_walk(const ColumnPlan& plan, Body body) {
  for_each_block_task(plan.tasks(), [&](int64_t task) { body(ColumnWalk(plan, task)); });
}

inline Grid grid_for(const ColumnPlan& plan, int shared_bytes = 0) {
  Grid grid = task_grid(plan.tasks(), kColumnThreads);
  grid.shared_bytes = shared_bytes;
  return grid;
}

}  // namespace lightop::gpu
