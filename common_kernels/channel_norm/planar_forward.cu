// Group norm and batch norm on the GPU in planar (NCHW) order, forward. channel_norm/planar_walk.cuh has the split.
//
// One sweep measures a set, and a second writes it. Where a block has the whole set, both are one launch and the
// second reads from cache, so memory is read once and written once.
#include "channel_norm/planar_walk.cuh"

namespace lightop::gpu {
namespace {

template <class E>
__global__ void __launch_bounds__(kMaxReducedThreads, E::kIsUnusual ? kPlanarBlocks : kPlanarBlocks + 1)
    planar_forward(const __grid_constant__ ChannelNormForward p, const __grid_constant__ PlanarPlan plan,
                   Moments<float>* records, Phases phases) {
  constexpr int kSize = E::kSize;
  for_each_block_task(p.shape.sets() * plan.parts, [&](int64_t task) {
    // The second launch starts where the first ended.
    const PlanarWalk walk(p.shape, plan, phases == Phases::kApply ? p.shape.sets() * plan.parts - 1 - task : task);
    Moments<float> moments{};
    auto measure = [&](Spot, const typename E::Raw& raw) {
      const Chunk<kSize> u = E::u(p, raw).value;
      if (moments.count == 0) moments.pivot = u[0];
      float sum = 0, squares = 0;
      unrolled<kSize>([&](int i) {
        const float deviation = u[i] - moments.pivot;
        sum += deviation, squares += deviation * deviation;
      });
      moments.sum += sum, moments.squares += squares, moments.count += kSize;
      if (is_power_of_two(moments.count)) moments = recentred(moments);
    };
    if (!p.frozen) {
      if (phases == Phases::kApply) {
        walk.for_each_record(records, [&](const Moments<float>& record) { absorb(moments, record); });
      } else {
        walk.for_each_segment(Order::kAscending, [&](const Segment& segment) {
          walk.for_each_chunk<4>(segment, [&](Spot spot) { return E::load_x(p, spot); }, measure);
        });
      }
      moments = merge_threads(moments, [](float& a, float& b) { sum_over_block(a, b); });
    }
    if (phases == Phases::kMeasure) {
      if (threadIdx.x == 0) records[task] = moments;
      return;
    }

    const float2 statistics = finish_set(p, walk.set, moments, walk.is_recorder());
    walk.for_each_segment(Order::kDescending, [&](const Segment& segment) {
      const Affine<kSize> affine = affine_of<kSize>(p, segment, statistics);
      walk.for_each_chunk<E::kIsUnusual ? 2 : 3>(
          segment, [&](Spot spot) { return E::load(p, spot); },
          [&](Spot spot, const auto& inputs) { E::write_y(p, spot, inputs, affine); });
    });
  });
}

}  // namespace

void run_planar(const ChannelNormForward& p, Launch& launch) {
  Moments<float>* records = take_planar_records<Moments<float>>(p.shape, launch);
  if (launch.sizing()) return;
  const PlanarPlan plan(p.shape, widest_chunk(p.shape.plane_size, p), device_of(launch));
  with_elements(p, plan.chunk_size, [&](auto elements) {
    enqueue_phases<planar_forward<decltype(elements)>>(p.frozen ? 1 : plan.parts, plan.grid(p.shape), launch, p, plan,
                                                       records);
  });
}

}  // namespace lightop::gpu
