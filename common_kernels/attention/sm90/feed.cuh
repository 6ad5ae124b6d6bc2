// The producer, which alone knows the schedule and which tiles are hidden. With each stage of the first ring it leaves
// a note of the step, so consumers do no more than follow those notes.
#pragma once

#include "attention/sm90/tasks.cuh"
#include "gpu/launch.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/roles.cuh"

namespace lightop::attention::hopper {

template <class T, int kWarpgroups = T::kTeams * T::kWarpgroups>
using Roles = sm90::Roles<kWarpgroups, 1, (kWarpgroups > 1), kWarpgroups == 2 ? 40 : 32>;

// Each thread's view of its team's shared memory.
template <class T>
class Rings {
  using Ring = sm90::Pipeline<kMostStages, T::kWarpgroups * kWarpgroupWarps>;
  using RingWithNotes = sm90::Pipeline<kMostStages, T::kWarpgroups * kWarpgroupWarps, true>;
  // A task's note is still read in the first step of the next, so a slot is free only well after its stage.
  static constexpr int kNotes = 2 * kMostStages;

  struct Control {
    Task tasks[kNotes];
    Step steps[kNotes];
    typename Ring::Barriers resident, second;
    typename RingWithNotes::Barriers first;
  };
  static_assert(sizeof(Control) <= T::kControlBytes);

  LIGHTOP_DEVICE Control& control() const { return *reinterpret_cast<Control*>(memory + T::kControl); }

 public:
  LIGHTOP_DEVICE explicit Rings(int team) : memory(sm90::aligned_shared_memory() + team * T::kTeamBytes) {}

  LIGHTOP_DEVICE void init_barriers() const {
    control().resident.init(), control().first.init(), control().second.init();
  }

  LIGHTOP_DEVICE Task& task(int slot) const { return control().tasks[slot % kNotes]; }

  LIGHTOP_DEVICE sm90::EmptyStage announce(const Step& step, int bytes) {
    control().steps[steps_++ % kNotes] = step;
    return first.acquire(bytes);
  }

  LIGHTOP_DEVICE Step wait_for_step(sm90::FullStage& stage) {
    stage = first.wait();
    Step step = control().steps[steps_++ % kNotes];
    // The shuffles tell the compiler that branches on these are uniform, which keeps descriptors in uniform registers.
    step.flags = __shfl_sync(kWholeWarp, step.flags, 0), step.task_slot = __shfl_sync(kWholeWarp, step.task_slot, 0);
    return step;
  }

  char* const memory;
  Ring resident{memory, T::kResidentStages, T::kResidentBytes, control().resident};
  RingWithNotes first{memory + T::kFirstRing, T::kFirstStages, T::kFirstBytes, control().first};
  Ring second{memory + T::kSecondRing, T::kSecondStages, T::kSecondBytes, control().second};

 private:
  unsigned steps_ = 0;
};

// A tile whose first row exists: no box is wholly out of a RowMap's bounds, where its addresses would be wild.
struct TileAt {
  template <int kDepth, int kRows>
  LIGHTOP_DEVICE void load(const sm90::EmptyStage& stage, int offset, const RowMap& rows) const {
    for_each_panel<kDepth>(rows, [&](int panel, auto... corner) {
      stage.load(offset + panel * kRows * kTileRowBytes, rows.map, corner...);
    });
  }

  template <int kDepth>
  LIGHTOP_DEVICE void prefetch(const RowMap& rows) const {
    for_each_panel<kDepth>(rows,
                           [&](int, auto... corner) { cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&rows.map, corner...); });
  }

  template <int kDepth, class Body>
  LIGHTOP_DEVICE void for_each_panel(const RowMap& rows, Body body) const {
    const int own_row = rows.end_row ? rows.end_row - length + row : row;
    const int own_sample = sample * rows.sample_step + (first_token + length) * rows.token_step;
    unrolled<kDepth / kPanel>([&](int panel) { body(panel, panel * kPanel, own_row, head, own_sample, rows.end_row); });
  }

  int sample, head, row;
  int first_token, length;  // of the sample
};

// The first of a sample's Facts for a head of the queries. Each sample has them for whole tiles.
LIGHTOP_DEVICE int first_facts(const Job& job, int sample, int head, int first_query) {
  const int tile = job.plan.is_varlen() ? first_query / gpu::kBlockRows + sample
                                        : sample * ceil_div(static_cast<int>(job.plan.queries), gpu::kBlockRows);
  return head * job.facts_per_head + tile * (gpu::kBlockRows / kPanel);
}

// Few tasks go to different blocks first.
LIGHTOP_DEVICE int team_in_grid(int team) { return team * gridDim.x + blockIdx.x; }

template <class T>
class Producer {
 public:
  LIGHTOP_DEVICE Producer(const Job& job, int team) : job_(job), team_(team), rings_(team) {}

  LIGHTOP_DEVICE void run() {
    const Schedule& schedule = job_.schedule;
    // Forward uses each step's second tile during the next step. This stands for the one before the first.
    if (T::kPass == Pass::kForward) rings_.second.acquire(0);
    int index = team_in_grid(team_) * max(schedule.run, 1), slot = 0;
    const int end = schedule.run ? min(index + schedule.run, schedule.tasks) : schedule.tasks;
#pragma unroll 1
    while (index < end) {
      Task& task = rings_.task(slot);
      if (describe_task<T>(job_, index, task)) feed(task, slot++);
      index = schedule.run ? index + 1
                           : (schedule.claimed ? atomicAdd(schedule.claimed, 1) : index) + gridDim.x * T::kTeams;
    }
    rings_.announce({Step::kStops}, 0);
  }

 private:
  LIGHTOP_DEVICE void feed(const Task& task, int slot) {
    ColumnTiles<T> tiles(job_, task);
    if (tiles.is_done()) return pass_over(slot);
    prefetch_rows(task);
    const int group = T::kIsKeySide ? job_.schedule.group.value : 1;
#pragma unroll 1
    for (int begins = Step::kBegins; !tiles.is_done();) {
      Step step{0, slot};
      tiles.take(step);
      const int flags = step.flags;
#pragma unroll 1
      for (int head = 0; head < group; ++head, begins = 0) {
        step.head = task.head * group + head;
        step.flags = flags | begins | (tiles.is_done() && head + 1 == group ? Step::kEnds : 0);
        if constexpr (T::kChangesScores) place_in_tables(task, step);
        load_step(task, step);
      }
    }
  }

  // A task that sees nothing still has results to write. Forward's loop takes a stage of each ring whatever it holds.
  LIGHTOP_DEVICE void pass_over(int slot) {
    rings_.announce({Step::kBegins | Step::kEnds | Step::kIsEmpty, slot}, 0);
    if constexpr (T::kPass == Pass::kForward) rings_.resident.acquire(0), rings_.second.acquire(0);
  }

  LIGHTOP_DEVICE void place_in_tables(const Task& task, Step& step) const {
    const AttentionPlan& plan = job_.plan;
    const int query = T::kIsKeySide ? step.column : task.row, key = T::kIsKeySide ? task.row : step.column;
    step.diagonal = step.head * plan.table_width() + plan.padded_queries() - 1 + key - query;
    step.mask_index =
        plan.mask_index(task.sample, step.head, (T::kIsKeySide ? task.column_token : task.row_token) + query) + key;
  }

  LIGHTOP_DEVICE TileAt rows_of(const Task& task) const {
    return {task.sample, task.head, task.row, task.row_token, task.band.queries};
  }

  // What cannot be loaded until the last task ends is at least brought to L2.
  LIGHTOP_DEVICE void prefetch_rows(const Task& task) const {
    const TileAt rows = rows_of(task);
    if constexpr (T::kResidentStages == 1) {
      rows.prefetch<T::kDepth>(job_.resident[0]);
      if constexpr (T::kMakesLogitGradient) rows.prefetch<T::kValueDepth>(job_.resident[1]);
    }
    if constexpr (T::kPass == Pass::kQueryGradient) rows.prefetch<T::kValueDepth>(job_.y_tiles);
  }

  LIGHTOP_DEVICE void load_step(const Task& task, const Step& step) {
    const AttentionPlan& plan = job_.plan;
    const int head = T::kIsKeySide ? step.head : job_.schedule.group.quotient(step.head);
    const TileAt columns{task.sample, head, step.column, task.column_token, task.band.keys};
    const bool has_bias = T::kChangesScores && plan.bias;

    const sm90::EmptyStage first = rings_.announce(step, T::kBias + (has_bias ? T::kBiasBytes : 0) + T::kFactsBytes);
    columns.load<T::kDepth, T::kColumns>(first, 0, job_.first);
    if (has_bias) {
      unrolled<T::kWarpgroups>([&](int warpgroup) {
        const RowPlace<T> place(job_, task, warpgroup * kPanel);
        const int row = place.row;
        first.load(T::kBias + warpgroup * kPanelBytes, job_.bias, T::kIsKeySide ? row : step.column,
                   T::kIsKeySide ? step.column : row, T::kIsKeySide ? step.head : place.head, task.sample);
      });
    }
    if constexpr (T::kIsKeySide) {
      const int facts = first_facts(job_, task.sample, step.head, task.column_token) + step.column / kPanel;
      first.load(T::kFacts, job_.fact_tiles, 0, facts);
    }
    if (step.has(Step::kBegins)) {
      const TileAt rows = rows_of(task);
      const sm90::EmptyStage resident = rings_.resident.acquire(T::kResidentBytes);
      rows.load<T::kDepth, T::kRows>(resident, 0, job_.resident[0]);
      if constexpr (T::kMakesLogitGradient) {
        rows.load<T::kValueDepth, T::kRows>(resident, T::kOtherResident, job_.resident[1]);
      }
    }
    columns.load<T::kValueDepth, T::kColumns>(rings_.second.acquire(T::kSecondBytes), 0, job_.second);
  }

  const Job& job_;
  const int team_;
  Rings<T> rings_;
};

// Consumer(job, team, warp).run() follows the producer's steps.
template <class T, class Consumer>
__global__ void __launch_bounds__(Roles<T>::kThreads, 1) attend(const __grid_constant__ Job job) {
#if LIGHTOP_HAS_WARPGROUPS
  constexpr int kTeamWarps = T::kWarpgroups * kWarpgroupWarps;
  if (Roles<T>::is_first_producer_thread()) {
    sm90::prefetch_maps(job.resident[0].map, job.first.map, job.second.map);
    unrolled<T::kTeams>([](int team) { Rings<T>(team).init_barriers(); });
    if (T::kPass == Pass::kForward && job.schedule.parts.value > 1) lightop::gpu::ptx::let_next_kernel_start();
  }
  sm90::publish_barriers();
  Roles<T>::template run_teams<T::kTeams>(
      [&](int team) { Producer<T>(job, team).run(); },
      [&](int warp) {
        Consumer(job, T::kTeams > 1 ? warp / kTeamWarps : 0, T::kTeams > 1 ? warp % kTeamWarps : warp).run();
      });
#endif
}

// Launches the kernel that is built for `form`, if it is this one.
template <template <class> class Consumer, class T>
void enqueue_if_chosen(const Form& form, const Job& job, const Launch& launch) {
  if (form.pass != T::kPass || form.changes_scores != T::kChangesScores || form.depth != T::kDepth ||
      form.warpgroups != T::kWarpgroups) {
    return;
  }
  const int blocks =
      std::min(ceil_div(job.schedule.tasks, std::max(job.schedule.run, 1)), device_of(launch).multiprocessors);
  enqueue<attend<T, Consumer<T>>>({dim3(blocks), dim3(Roles<T>::kThreads), T::kTeams * T::kTeamBytes}, launch, job);
}

}  // namespace lightop::attention::hopper
