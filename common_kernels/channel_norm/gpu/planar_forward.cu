// Group norm and batch norm on the GPU in planar (NCHW) order, forward. channel_norm/gpu/planar_plan.h has the split.
//
// One sweep measures a set, and a second writes it.
#include "channel_norm/gpu/planar_walk.cuh"

namespace lightop::channel_norm::gpu {
namespace {

constexpr int kAhead = 4;

template <int kSize>
LIGHTOP_DEVICE void measure(const Chunk<kSize>& u, Moments<float>& moments) {
  if (moments.count == 0) moments.pivot = u[0];
  float sum = 0, squares = 0;
  unrolled<kSize>([&](int i) {
    const float deviation = u[i] - moments.pivot;
    sum += deviation, squares += deviation * deviation;
  });
  moments.sum += sum, moments.squares += squares, moments.count += kSize;
  if (is_power_of_two(moments.count)) moments = recentred(moments);
}

template <class E, bool kHasEdges>
__global__ void __launch_bounds__(kPlanarThreads, kPlanarBlocks)
    planar_forward(const __grid_constant__ ChannelNormForward p, const __grid_constant__ PlanarPlan plan,
                   const __grid_constant__ PlanarSweep sweep, Moments<float>* records) {
  __shared__ RowReducer::Shared reducer_memory;
  const PlanarWalk<E, kHasEdges> walk(p.shape, plan, sweep);
  auto queue = E::template queue<kAhead>(p, sweep.queue, walk.strand);
  const RawChunk<1> weight = p.weight.load_one(walk.channel), bias = p.bias.load_one(walk.channel);
  const RunningValues running = p.frozen || walk.is_recorder ? load_running(p, walk.set) : RunningValues{};
  const RowReducer reducer(plan.team, reducer_memory);

  Moments<float> moments{};
  if (!p.frozen) {
    if (sweep.phases == Phases::kApply) {
      walk.for_each_record(plan, records, [&](const Moments<float>& record) { absorb(moments, record); });
    } else {
      walk.sweep(p, sweep.queue, queue,
                 [&](auto elements, Spot<1>, const auto& inputs) { measure(elements.u(p, inputs[0]).value, moments); });
      queue.turn();
    }
    moments =
        reducer.merge_warps(0, merge_threads(moments, [](float& a, float& b) { sum_over_lanes(kWarpSize, a, b); }));
  }
  if (sweep.phases == Phases::kMeasure) {
    if (threadIdx.x == 0) records[walk.task] = moments;
    return;
  }

  const float2 statistics = finish_set(p, walk.set, moments, running, walk.is_recorder);
  const ChannelAffine affine(statistics, p.weight.value(weight, 1), p.bias.value(bias));
  walk.sweep(p, sweep.queue, queue, [&](auto elements, Spot<1> spot, const auto& inputs) {
    elements.write_y(p, spot, inputs, affine.for_chunks(elements));
  });
}

}  // namespace

void run_planar(const ChannelNormForward& p, Launch& launch) {
  Moments<float>* records = take_planar_records<Moments<float>>(p, launch);
  if (launch.sizing()) return;
  const PlanarPlan plan = plan_planar(p, planar_chunk_size(p), launch);
  with_planar_build(p, plan, [&](auto elements, auto has_edges) {
    enqueue_planar<planar_forward<decltype(elements), has_edges()>>(p, plan, kAhead, launch, records);
  });
}

}  // namespace lightop::channel_norm::gpu
