// One thread's place in a PlanarPlan, and the launches of a planar kernel.
#pragma once

#include "channel_norm/gpu/elements.cuh"
#include "channel_norm/gpu/planar_plan.h"
#include "gpu/row_reducer.cuh"

namespace lightop::channel_norm::gpu {

// What differs between the launches of one problem. A task is a part of a set, and blockIdx.y counts them.
struct PlanarSweep {
  Phases phases;
  int64_t first_task, task_step;
  QueuePlan queue;
};

template <class E, bool kHasEdges>
struct PlanarWalk {
  LIGHTOP_DEVICE PlanarWalk(const ChannelShape& shape, const PlanarPlan& plan, const PlanarSweep& sweep)
      : task(sweep.first_task + sweep.task_step * blockIdx.y) {
    const auto [own_set, part] = plan.parts.divide(task);
    const auto [sample, group] = plan.groups.divide(own_set);
    const int64_t thread = (part + blockIdx.x) * blockDim.x + threadIdx.x;
    const auto [line, lane] = plan.line_lanes.divide(thread);
    const auto [plane, chunk] = plan.across.divide(lane);
    const bool has_line = line < shape.group_channels;
    set = own_set, channel = group * shape.group_channels + (has_line ? line : 0);
    is_recorder = thread == 0;
    leads_segment = has_line && lane % kWarpSize == 0;
    partial_row = sample * ceil_div(int64_t{plan.line_lanes}, kWarpSize) + lane / kWarpSize;

    const int64_t start = ((sample + plane) * shape.channels + channel) * shape.plane_size;
    const bool has_plane = has_line && plane < plan.down;
    int steps = plan.whole_steps + ((plan.steps_down ? plane : chunk) < plan.extra_lanes), head = 0;
    if constexpr (kHasEdges) {
      head = -start & (E::kSize - 1);
      const int tail = (shape.plane_size - head) & (E::kSize - 1);
      steps = plan.across.divide((shape.plane_size - head) / E::kSize - chunk + plan.across - 1).quotient;
      const int64_t to_tail = shape.plane_size - tail;
      edges = {start + chunk + (chunk < head ? 0 : to_tail), to_tail, has_plane ? (chunk < head) + (chunk < tail) : 0};
    }
    strand = Strand<>{start + head + chunk * E::kSize, plan.stride, has_plane ? steps : 0}.reversed(sweep.phases ==
                                                                                                    Phases::kApply);
  }

  // Calls work(Elements{}, spot, inputs) for the queue's chunks, and then for the edges.
  template <class Problem, class Queue, class Work>
  LIGHTOP_DEVICE void sweep(const Problem& p, const QueuePlan& plan, Queue& queue, Work work) const {
    queue.sweep([&](Spot<1> spot, const auto& inputs) { work(E{}, spot, inputs); });
    if constexpr (kHasEdges) {
      using Single = typename E::Single;
      Single::template queue<1>(p, plan, edges).template sweep<2>([&](Spot<1> spot, const auto& inputs) {
        work(Single{}, spot, inputs);
      });
    }
  }

  // Calls body(record) for this thread's share of the set's records.
  template <class Record, class Body>
  LIGHTOP_DEVICE void for_each_record(const PlanarPlan& plan, const Record* records, Body body) const {
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < plan.parts; i += blockDim.x) body(records[set * plan.parts + i]);
  }

  int64_t task, set, channel, partial_row;
  bool is_recorder, leads_segment;
  Strand<> strand, edges;
};

// The thread's one channel.
struct ChannelAffine {
  LIGHTOP_DEVICE ChannelAffine(float2 statistics, float weight, float bias)
      : mean(statistics.x), gain(statistics.y * weight), bias(bias) {}

  template <class E>
  LIGHTOP_DEVICE Affine<E::kSize> for_chunks(E) const {
    return {filled<E::kSize>(mean), filled<E::kSize>(gain), filled<E::kSize>(bias)};
  }

  float mean, gain, bias;
};

// Whole chunks are preferred to wider ones with edges.
template <class Problem>
int planar_chunk_size(const Problem& p) {
  const int whole = widest_chunk(p.shape.plane_size, p), aligned = widest_chunk(kChunkSizes[0], p);
  return whole == 1 && PlanarPlan::can_take(p.shape.plane_size, aligned) ? aligned : whole;
}

// Calls body(Elements{}, std::bool_constant<has_edges>{}).
template <class Body>
void with_planar_build(const ChannelNorm& p, const PlanarPlan& plan, Body body) {
  with_elements(p, plan.chunk_size, [&](auto elements) {
    if constexpr (decltype(elements)::kSize > 1) {
      if (plan.has_edges) return body(elements, std::true_type{});
    }
    body(elements, std::false_type{});
  });
}

template <class Problem>
PlanarPlan plan_planar(const Problem& p, int chunk_size, const Launch& launch) {
  return {p.shape, chunk_size, input_count(p, Phases::kBoth), !p.frozen, device_of(launch)};
}

// The most that `need(plan)` can be, whatever the addresses.
template <class Problem, class Need>
int64_t most_over_planar_plans(const Problem& p, const Launch& launch, Need need) {
  return most_over_chunk_sizes(kChunkSizes[0], [&](int size) -> int64_t {
    return PlanarPlan::can_take(p.shape.plane_size, size) ? int64_t{need(plan_planar(p, size, launch))} : 0;
  });
}

// Room for each part's record, if there is more than one part.
template <class Record, class Problem>
Record* take_planar_records(const Problem& p, Launch& launch) {
  const int64_t parts = most_over_planar_plans(p, launch, [](const PlanarPlan& plan) { return plan.parts; });
  return launch.take<Record>(parts > 1 && !p.frozen ? p.shape.sets() * parts : 0);
}

template <auto kKernel, class Problem, class... Args>
void enqueue_planar(const Problem& p, const PlanarPlan& plan, int ahead, const Launch& launch, const Args&... args) {
  constexpr int64_t kMostTasks = 65535;
  const int threads = plan.team.group_threads;
  const int room = device_of(launch).shared_bytes_for(kPlanarBlocks) - RowTeam::kSharedBytes;
  auto run = [&](Phases phases) {
    const QueuePlan queue(plan.chunk_size, threads, input_count(p, phases), plan.most_steps(), ahead,
                          phases == Phases::kBoth ? room : 0);
    const int64_t tasks = p.shape.sets() * plan.parts;
    for (int64_t done = 0; done < tasks; done += kMostTasks) {
      // A second launch starts where the first ended.
      const bool descends = phases == Phases::kApply;
      const PlanarSweep sweep{phases, descends ? tasks - 1 - done : done, descends ? -1 : 1, queue};
      const Grid grid{dim3(plan.team.cluster_size, std::min(tasks - done, kMostTasks)), dim3(threads), queue.bytes,
                      plan.team.cluster_size};
      enqueue<kKernel>(grid, launch, p, plan, sweep, args...);
    }
  };
  if (!p.frozen) run(plan.parts == 1 ? Phases::kBoth : Phases::kMeasure);
  if (p.frozen || plan.parts > 1) run(Phases::kApply);
}

}  // namespace lightop::channel_norm::gpu
