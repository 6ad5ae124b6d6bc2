// Group norm and batch norm on the GPU in interleaved (NHWC) order, forward. channel_norm/gpu/interleaved_walk.cuh has
// the split.
//
// Loads run along the channels whatever the size of a group, so nothing is transposed. One sweep measures, and a
// second writes; it goes last to first, to find the end of the first still in shared memory or L2.
#include "channel_norm/gpu/interleaved_walk.cuh"

namespace lightop::channel_norm::gpu {
namespace {

constexpr int kAhead = 8;

template <int kSize>
struct ColumnMoments {
  Chunk<kSize> pivot, sum, squares;
  float count;

  LIGHTOP_DEVICE void add(const Chunk<kSize>& u) {
    if (count == 0) pivot = u;
    unrolled<kSize>([&](int i) {
      const float deviation = u[i] - pivot[i];
      sum[i] += deviation, squares[i] += deviation * deviation;
    });
    if (!is_power_of_two(++count)) return;
    unrolled<kSize>([&](int i) {
      const Moments<float> moved = recentred({pivot[i], sum[i], squares[i], count});
      pivot[i] = moved.pivot, sum[i] = moved.sum, squares[i] = moved.squares;
    });
  }
};

template <class AnyMerger>
LIGHTOP_DEVICE void merge_set(const ChannelNormForward& p, const Moments<float>* records, const AnyMerger& merger) {
  const RunningValues running = merger.is_recorder() ? load_running(p, merger.set) : RunningValues{};
  Moments<float> moments{};
  merger.for_each_record(records, [&](const Moments<float>& record) { absorb(moments, record); });
  moments = merge_threads(moments, [&](float& a, float& b) { merger.sum(a, b); });
  if (merger.is_recorder()) finish_set(p, merger.set, moments, running, true);
}

__global__ void __launch_bounds__(kMaxReducedThreads)
    merge_moments(const __grid_constant__ ChannelNormForward p, const __grid_constant__ InterleavedPlan plan,
                  Moments<float>* records) {
  merge_all_sets(p.shape, plan, [&](const auto& merger) { merge_set(p, records, merger); });
}

template <class E>
__global__ void __launch_bounds__(kColumnThreads, kInterleavedBlocks)
    interleaved_forward(const __grid_constant__ ChannelNormForward p, const __grid_constant__ InterleavedPlan plan,
                        const __grid_constant__ QueuePlan queue_plan, Moments<float>* records, Phases phases) {
  constexpr int kSize = E::kSize;
  __shared__ ChannelBoard<kSize> board;
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    auto queue = E::template queue<kAhead>(p, queue_plan, walk.strand(plan.width).reversed(phases == Phases::kApply));
    if (phases != Phases::kApply) {
      ColumnMoments<kSize> own{};
      queue.sweep([&](Spot<1>, const auto& inputs) { own.add(E::u(p, inputs[0]).value); });
      queue.turn();
      board.pin({own.pivot, own.sum, own.squares});
      walk.for_each_slab_column([&](int index, int64_t flat_column) {
        // The first round finds the mean, which is then the second's pivot.
        Moments<float> total{board.planes[0][index]};
#pragma unroll 1
        for (int round = 0; round < 2; ++round) {
          total = {recentred(total).pivot};
          walk.for_each_level(index, [&](int level, int place) {
            const float count = walk.steps_of(level);
            total.add({board.planes[0][place], board.planes[1][place], board.planes[2][place], count});
          });
        }
        records[walk.part * plan.columns() + flat_column] = total;
      });
      if (phases == Phases::kMeasure) return;
      merge_own_sets(plan, walk, [&](const auto& merger) { merge_set(p, records, merger); });
    }

    const Affine<kSize> affine = affine_of(p, plan, walk, board, [&](int64_t set, int64_t flat_column) {
      if (!p.frozen) return saved_statistics(p, set);
      return finish_set(p, set, {}, load_running(p, set), walk.part == 0 && flat_column == set * plan.set_width);
    });
    queue.sweep([&](Spot<1> spot, const auto& inputs) { E::write_y(p, spot, inputs, affine); });
  });
}

}  // namespace

void run_interleaved(const ChannelNormForward& p, Launch& launch) {
  const InterleavedRecords<Moments<float>> records(p, launch);
  if (launch.sizing()) return;

  const InterleavedPlan plan(p.shape, widest_chunk(as_columns(p.shape).width, p), device_of(launch));
  with_elements(p, plan.chunk_size, [&](auto elements) {
    enqueue_interleaved<interleaved_forward<decltype(elements)>, merge_moments>(p, plan, kAhead, records.data, launch);
  });
}

}  // namespace lightop::channel_norm::gpu
