// Group norm and batch norm on the GPU in planar (NCHW) order, backward. channel_norm/planar_walk.cuh has the split.
//
// One sweep sums d and d * n, which give both the set's means and the parameters' gradients. A second writes the
// input gradients. Both work z out again from x, so forward saves nothing but the statistics.
#include "channel_norm/planar_walk.cuh"

namespace lightop::gpu {
namespace {

LIGHTOP_HOST_DEVICE bool leaves_partial_rows(const ChannelNormBackward& p) {
  return (p.grad_weight || p.grad_bias) && !p.sets_are_channels();
}

template <class E>
__global__ void __launch_bounds__(kMaxReducedThreads, kPlanarBlocks)
    planar_backward(const __grid_constant__ ChannelNormBackward p, const __grid_constant__ PlanarPlan plan,
                    const __grid_constant__ ChannelSums channel_sums, SetSums* records, Phases phases) {
  constexpr int kSize = E::kSize, kInFlight = E::kIsUnusual ? 2 : 4;
  auto load = [&](Spot spot) { return E::load_with_gradient(p, spot); };
  for_each_block_task(p.shape.sets() * plan.parts, [&](int64_t task) {
    // The second launch starts where the first ended.
    const PlanarWalk walk(p.shape, plan, phases == Phases::kApply ? p.shape.sets() * plan.parts - 1 - task : task);
    const float2 statistics = saved_statistics(p, walk.set);
    SetSums sums{};
    auto measure = [&](const Segment& segment) {
      const Affine<kSize> affine = affine_of<kSize>(p, segment, statistics);
      float d = 0, dn = 0;
      walk.for_each_chunk<kInFlight>(segment, load, [&](Spot, const auto& inputs) {
        const auto terms = E::terms(p, inputs, affine);
        float chunk_d = 0, chunk_dn = 0;
        unrolled<kSize>([&](int i) { chunk_d += terms.d[i], chunk_dn += terms.d[i] * terms.deviation[i]; });
        d += chunk_d, dn += chunk_dn;
      });
      dn *= statistics.y;
      if (segment.exists) sums.add(d, dn, p.weight.at(segment.channel, 1));
      if (!leaves_partial_rows(p)) return;
      sum_over_lanes(plan.team_lanes, d, dn);
      if (!segment.exists || (threadIdx.x & plan.team_lanes - 1) != 0) return;
      const int64_t row = walk.sample * plan.segments + segment.index;
      channel_sums.plain.partial(row, segment.channel, p.shape.channels) = d;
      channel_sums.times_n.partial(row, segment.channel, p.shape.channels) = dn;
    };
    if (p.needs_sums()) {
      if (phases == Phases::kApply) {
        walk.for_each_record(records, [&](const SetSums& part) {
          sums = {sums.d + part.d, sums.dn + part.dn, sums.g + part.g, sums.gn + part.gn};
        });
      } else {
        walk.for_each_segment(Order::kAscending, measure);
      }
      sum_over_block(sums.d, sums.dn, sums.g, sums.gn);
    }
    if (phases == Phases::kMeasure) {
      if (threadIdx.x == 0) records[task] = sums;
      return;
    }

    const float2 correction = finish_set(p, walk.set, sums, walk.is_recorder());
    if (!p.grad_x && !p.grad_residual) return;
    walk.for_each_segment(Order::kDescending, [&](const Segment& segment) {
      const Affine<kSize> affine = affine_of<kSize>(p, segment, statistics);
      walk.for_each_chunk<kInFlight>(segment, load, [&](Spot spot, const auto& inputs) {
        E::write_gradients(p, spot, inputs, affine, filled<kSize>(correction.x), filled<kSize>(correction.y));
      });
    });
  });
}

}  // namespace

void run_planar(const ChannelNormBackward& p, Launch& launch) {
  const ChannelShape& shape = p.shape;
  const int64_t most_segments = most_over_chunk_sizes(
      shape.plane_size, [&](int size) { return PlanarPlan(shape, size, device_of(launch)).segments; });
  const ChannelSums sums(p, leaves_partial_rows(p) ? shape.samples * most_segments : 0, launch);
  SetSums* records = take_planar_records<SetSums>(shape, launch);
  if (launch.sizing()) return;

  const PlanarPlan plan(shape, widest_chunk(shape.plane_size, p), device_of(launch));
  with_elements(p, plan.chunk_size, [&](auto elements) {
    enqueue_phases<planar_backward<decltype(elements)>>(p.needs_sums() ? plan.parts : 1, plan.grid(shape), launch, p,
                                                        plan, sums, records);
  });
  if (leaves_partial_rows(p))
    finish_column_sums({sums.plain, sums.times_n}, shape.samples * plan.segments, shape.channels, launch);
}

}  // namespace lightop::gpu
