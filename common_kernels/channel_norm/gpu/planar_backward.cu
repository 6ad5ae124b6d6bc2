// Group norm and batch norm on the GPU in planar (NCHW) order, backward. channel_norm/gpu/planar_plan.h has the split.
//
// One sweep sums d and d * n, which give both the set's means and the parameters' gradients. A second writes the
// input gradients. Both work z out again from x, so forward saves nothing but the statistics. With frozen ones the
// first sweep does it all.
#include "channel_norm/gpu/planar_walk.cuh"

namespace lightop::channel_norm::gpu {
namespace {

constexpr int kAhead = 3;

template <class E, bool kHasEdges>
__global__ void __launch_bounds__(kPlanarThreads, E::kIsUnusual ? 1 : kPlanarBlocks)
    planar_backward(const __grid_constant__ ChannelNormBackward p, const __grid_constant__ PlanarPlan plan,
                    const __grid_constant__ PlanarSweep sweep, const __grid_constant__ ChannelSums channel_sums,
                    float2* records) {
  __shared__ RowReducer::Shared reducer_memory;
  const PlanarWalk<E, kHasEdges> walk(p.shape, plan, sweep);
  auto queue = E::template queue<kAhead>(p, sweep.queue, walk.strand);
  const float2 statistics = saved_statistics(p, walk.set);
  const RawChunk<1> raw_weight = p.weight.load_one(walk.channel), raw_bias = p.bias.load_one(walk.channel);
  const RowReducer reducer(plan.team, reducer_memory);
  const float weight = p.weight.value(raw_weight, 1);
  const ChannelAffine affine(statistics, weight, p.bias.value(raw_bias));

  float2 sums{};
  if (p.needs_sums()) {
    if (sweep.phases == Phases::kApply && !p.frozen) {
      walk.for_each_record(plan, records, [&](float2 record) { sums.x += record.x, sums.y += record.y; });
    } else {
      float d = 0, dn = 0;
      walk.sweep(p, sweep.queue, queue, [&](auto elements, Spot<1> spot, const auto& inputs) {
        const auto terms = elements.terms(p, inputs, affine.for_chunks(elements));
        if (p.frozen) elements.write_frozen_gradients(p, spot, terms.d, affine.for_chunks(elements));
        float chunk_d = 0, chunk_dn = 0;
        unrolled<decltype(elements)::kSize>(
            [&](int i) { chunk_d += terms.d[i], chunk_dn += terms.d[i] * terms.deviation[i]; });
        d += chunk_d, dn += chunk_dn;
      });
      queue.turn();
      if (walk.strand.steps > 0) dn *= statistics.y, sums = set_sums(p, d, dn, weight);
      if (p.leaves_partial_rows()) {
        sum_over_lanes(plan.segment_lanes, d, dn);
        if (walk.leads_segment) channel_sums.leave(walk.partial_row, walk.channel, p.shape.channels, d, dn);
      }
    }
    if (p.frozen) return;
    sums = reducer.sum(0, sums.x, sums.y);
  }
  if (sweep.phases == Phases::kMeasure) {
    if (threadIdx.x == 0) records[walk.task] = sums;
    return;
  }

  const float2 correction = finish_set(p, walk.set, sums, statistics.y, weight, walk.is_recorder);
  if (!p.grad_x && !p.grad_residual) return await_copies<0>(0);
  walk.sweep(p, sweep.queue, queue, [&](auto elements, Spot<1> spot, const auto& inputs) {
    constexpr int kSize = decltype(elements)::kSize;
    elements.write_gradients(p, spot, inputs, affine.for_chunks(elements), filled<kSize>(correction.x),
                             filled<kSize>(correction.y));
  });
}

}  // namespace

void run_planar(const ChannelNormBackward& p, Launch& launch) {
  const ChannelShape& shape = p.shape;
  const int64_t most_segments =
      most_over_planar_plans(p, launch, [](const PlanarPlan& plan) { return plan.segments(); });
  const ChannelSums sums(p, shape.samples * most_segments, launch);
  float2* records = take_planar_records<float2>(p, launch);
  if (launch.sizing()) return;

  const PlanarPlan plan = plan_planar(p, planar_chunk_size(p), launch);
  with_planar_build(p, plan, [&](auto elements, auto has_edges) {
    enqueue_planar<planar_backward<decltype(elements), has_edges()>>(p, plan, kAhead, launch, sums, records);
  });
  finish_column_sums({sums.plain, sums.times_n}, shape.samples * plan.segments(), shape.channels, launch);
}

}  // namespace lightop::channel_norm::gpu
