// Group norm and batch norm on the GPU in interleaved (NHWC) order, forward. channel_norm/interleaved_walk.cuh has
// the split.
//
// Loads run along the channels whatever the size of a group, so nothing is transposed. One sweep measures, and a
// second writes; it goes last to first, to find the end of the first still in L2.
#include "channel_norm/interleaved_walk.cuh"

namespace lightop::gpu {
namespace {

template <int kSize>
struct ColumnMoments {
  Chunk<kSize> pivot, sum, squares;
  float count;

  LIGHTOP_DEVICE Moments<float> operator[](int i) const { return {pivot[i], sum[i], squares[i], count}; }

  LIGHTOP_DEVICE void add(const Chunk<kSize>& u) {
    if (count == 0) pivot = u;
    unrolled<kSize>([&](int i) {
      const float deviation = u[i] - pivot[i];
      sum[i] += deviation, squares[i] += deviation * deviation;
    });
    if (is_power_of_two(++count)) unrolled<kSize>([&](int i) { set(i, recentred((*this)[i])); });
  }

  LIGHTOP_DEVICE void merge(const ColumnMoments& other) {
    unrolled<kSize>([&](int i) {
      Moments<float> total = (*this)[i];
      absorb(total, other[i]);
      set(i, total);
    });
    count += other.count;
  }

  LIGHTOP_DEVICE void set(int i, const Moments<float>& moments) {
    pivot[i] = moments.pivot, sum[i] = moments.sum, squares[i] = moments.squares;
  }
};

// The records are [parts, samples, channels].
LIGHTOP_DEVICE void merge_set(const ChannelNormForward& p, const InterleavedPlan& plan, const Moments<float>* records,
                              const Merger& merger) {
  Moments<float> moments{};
  merger.for_each_record(p.shape, plan, [&](int64_t part, int64_t member) {
    absorb(moments, records[part * plan.columns() + merger.set * p.shape.group_channels + member]);
  });
  moments = merge_threads(moments, [&](float& a, float& b) { sum_over_lanes(plan.team_lanes, a, b); });
  if (merger.is_recorder()) finish_set(p, merger.set, moments, true);
}

__global__ void __launch_bounds__(kColumnThreads)
    merge_moments(const __grid_constant__ ChannelNormForward p, const __grid_constant__ InterleavedPlan plan,
                  const Moments<float>* records) {
  merge_all_sets(p.shape, plan, [&](const Merger& merger) { merge_set(p, plan, records, merger); });
}

template <class E>
__global__ void __launch_bounds__(kColumnThreads, kInterleavedBlocks)
    interleaved_forward(const __grid_constant__ ChannelNormForward p, const __grid_constant__ InterleavedPlan plan,
                        Moments<float>* records, Phases phases) {
  constexpr int kSize = E::kSize;
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    if (phases != Phases::kApply) {
      ColumnMoments<kSize> moments{};
      walk.for_each_row<E::kIsUnusual ? 4 : 6>([&](int64_t row) { return E::load_x(p, {row, walk.column}); },
                                               [&](int64_t, const auto& raw) { moments.add(E::u(p, raw).value); });
      moments = walk.reduce_down(moments);
      if (walk.is_leader())
        unrolled<kSize>([&](int i) { records[walk.part * plan.columns() + walk.flat_column + i] = moments[i]; });
      if (phases == Phases::kMeasure) return;
      merge_own_sets(p.shape, plan, walk, [&](const Merger& merger) { merge_set(p, plan, records, merger); });
    }

    const Affine<kSize> affine = affine_of<kSize>(p, walk, [&](int64_t set) {
      return p.frozen ? finish_set(p, set, Moments<float>{}, walk.part == 0 && walk.is_leader())
                      : saved_statistics(p, set);
    });
    walk.for_each_row<E::kIsUnusual ? 2 : 4, Order::kDescending>(
        [&](int64_t row) { return E::load(p, {row, walk.column}); },
        [&](int64_t row, const auto& inputs) { E::write_y(p, {row, walk.column}, inputs, affine); });
  });
}

}  // namespace

void run_interleaved(const ChannelNormForward& p, Launch& launch) {
  const ChannelShape& shape = p.shape;
  auto* records = launch.take<Moments<float>>(
      p.frozen ? 0 : most_interleaved_parts(shape, launch) * shape.samples * shape.channels);
  if (launch.sizing()) return;

  const InterleavedPlan plan(shape, widest_chunk(shape.channels, p), device_of(launch));
  with_elements(p, plan.chunk_size, [&](auto elements) {
    auto sweep = [&](Phases phases) {
      enqueue<interleaved_forward<decltype(elements)>>(grid_for(plan), launch, p, plan, records, phases);
    };
    if (p.frozen) return sweep(Phases::kApply);
    if (plan.has_whole_sets) return sweep(Phases::kBoth);
    sweep(Phases::kMeasure);
    enqueue<merge_moments>(merging_grid(shape, plan), launch, p, plan, records);
    sweep(Phases::kApply);
  });
}

}  // namespace lightop::gpu
