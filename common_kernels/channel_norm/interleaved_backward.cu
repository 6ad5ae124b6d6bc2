// Group norm and batch norm on the GPU in interleaved (NHWC) order, backward. channel_norm/interleaved_walk.cuh has
// the split.
//
// One sweep sums d and d * n, which give both the sets' means and the parameters' gradients. A second writes the
// input gradients. Both work z out again from x, so forward saves nothing but the statistics.
#include "channel_norm/interleaved_walk.cuh"

namespace lightop::gpu {
namespace {

struct Scratch {
  ChannelSums sums;     // whose partial rows, [parts, samples], are the records
  float2* corrections;  // each set's shift and tilt
};

LIGHTOP_DEVICE void merge_set(const ChannelNormBackward& p, const InterleavedPlan& plan, const Scratch& scratch,
                              const Merger& merger) {
  const ChannelShape& shape = p.shape;
  const int64_t sample = merger.set / shape.groups,
                first_channel = (merger.set - sample * shape.groups) * shape.group_channels;
  SetSums sums{};
  merger.for_each_record(shape, plan, [&](int64_t part, int64_t member) {
    const int64_t row = part * shape.samples + sample, channel = first_channel + member;
    sums.add(scratch.sums.plain.partial(row, channel, shape.channels),
             scratch.sums.times_n.partial(row, channel, shape.channels), p.weight.at(channel, 1));
  });
  sum_over_lanes(plan.team_lanes, sums.d, sums.dn, sums.g, sums.gn);
  if (merger.is_recorder()) scratch.corrections[merger.set] = finish_set(p, merger.set, sums, true);
}

__global__ void __launch_bounds__(kColumnThreads)
    merge_sums(const __grid_constant__ ChannelNormBackward p, const __grid_constant__ InterleavedPlan plan,
               const __grid_constant__ Scratch scratch) {
  merge_all_sets(p.shape, plan, [&](const Merger& merger) { merge_set(p, plan, scratch, merger); });
}

template <class E>
__global__ void __launch_bounds__(kColumnThreads, kInterleavedBlocks)
    interleaved_backward(const __grid_constant__ ChannelNormBackward p, const __grid_constant__ InterleavedPlan plan,
                         const __grid_constant__ Scratch scratch, Phases phases) {
  constexpr int kSize = E::kSize, kInFlight = E::kIsUnusual ? 2 : 3;
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    auto load = [&](int64_t row) { return E::load_with_gradient(p, {row, walk.column}); };
    const Affine<kSize> affine = affine_of<kSize>(p, walk, [&](int64_t set) { return saved_statistics(p, set); });
    if (phases != Phases::kApply) {
      ColumnTotals<kSize, 2> totals{};
      walk.for_each_row<kInFlight>(load, [&](int64_t, const auto& inputs) {
        const auto terms = E::terms(p, inputs, affine);
        add(totals.sums[0], terms.d);
        unrolled<kSize>([&](int i) { totals.sums[1][i] += terms.d[i] * terms.deviation[i]; });
      });
      totals = walk.reduce_down(totals);
      if (walk.is_leader()) {
        const int64_t row = walk.part * p.shape.samples + walk.batch;
        for_each_column_set<kSize>(p.shape, walk, [&](int i, int64_t set) {
          scratch.sums.plain.partial(row, walk.column + i, p.shape.channels) = totals.sums[0][i];
          scratch.sums.times_n.partial(row, walk.column + i, p.shape.channels) =
              totals.sums[1][i] * saved_statistics(p, set).y;
        });
      }
      if (phases == Phases::kMeasure) return;
      merge_own_sets(p.shape, plan, walk, [&](const Merger& merger) { merge_set(p, plan, scratch, merger); });
    }

    if (!p.grad_x && !p.grad_residual) return;
    Chunk<kSize> shift{}, tilt{};
    if (!p.frozen) {
      for_each_column_set<kSize>(p.shape, walk, [&](int i, int64_t set) {
        const float2 correction = scratch.corrections[set];
        shift[i] = correction.x, tilt[i] = correction.y;
      });
    }
    walk.for_each_row<kInFlight, Order::kDescending>(load, [&](int64_t row, const auto& inputs) {
      E::write_gradients(p, {row, walk.column}, inputs, affine, shift, tilt);
    });
  });
}

}  // namespace

void run_interleaved(const ChannelNormBackward& p, Launch& launch) {
  const ChannelShape& shape = p.shape;
  const int64_t most_rows = p.needs_sums() ? most_interleaved_parts(shape, launch) * shape.samples : 0;
  const Scratch scratch{ChannelSums(p, most_rows, launch), launch.take<float2>(shape.sets())};
  if (launch.sizing()) return;

  const InterleavedPlan plan(shape, widest_chunk(shape.channels, p), device_of(launch));
  with_elements(p, plan.chunk_size, [&](auto elements) {
    auto sweep = [&](Phases phases) {
      enqueue<interleaved_backward<decltype(elements)>>(grid_for(plan), launch, p, plan, scratch, phases);
    };
    if (!p.needs_sums()) return sweep(Phases::kApply);
    if (plan.has_whole_sets) return sweep(Phases::kBoth);
    sweep(Phases::kMeasure);
    enqueue<merge_sums>(merging_grid(shape, plan), launch, p, plan, scratch);
    sweep(Phases::kApply);
  });
  if (p.sets_are_channels()) return;
  finish_column_sums({scratch.sums.plain, scratch.sums.times_n}, plan.parts * shape.samples, shape.channels, launch);
}

}  // namespace lightop::gpu
