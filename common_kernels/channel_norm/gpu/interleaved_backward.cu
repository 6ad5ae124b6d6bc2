// Group norm and batch norm on the GPU in interleaved (NHWC) order, backward. channel_norm/gpu/interleaved_walk.cuh has
// the split.
//
// One sweep sums d and d * n, which give both the sets' means and the parameters' gradients. A second writes the
// input gradients. Both work z out again from x, so forward saves nothing but the statistics. With frozen ones the
// first sweep does it all.
#include "channel_norm/gpu/interleaved_walk.cuh"

namespace lightop::channel_norm::gpu {
namespace {

constexpr int kAhead = 4;

struct Scratch {
  float2* records;      // of set_sums
  float2* corrections;  // each set's shift and tilt
  ChannelSums sums;     // [parts, samples] partial rows
};

template <class AnyMerger>
LIGHTOP_DEVICE void merge_set(const ChannelNormBackward& p, const Scratch& scratch, const AnyMerger& merger) {
  const int64_t set = merger.has_set ? merger.set : 0;
  const float rstd = saved_statistics(p, set).y;
  const RawChunk<1> weight = p.weight.load_one(p.sets_are_channels ? set : 0);
  float2 sums{};
  merger.for_each_record(scratch.records, [&](float2 record) { sums.x += record.x, sums.y += record.y; });
  merger.sum(sums.x, sums.y);
  if (merger.is_recorder()) scratch.corrections[set] = finish_set(p, set, sums, rstd, p.weight.value(weight, 1), true);
}

__global__ void __launch_bounds__(kMaxReducedThreads)
    merge_sums(const __grid_constant__ ChannelNormBackward p, const __grid_constant__ InterleavedPlan plan,
               const __grid_constant__ Scratch scratch) {
  merge_all_sets(p.shape, plan, [&](const auto& merger) { merge_set(p, scratch, merger); });
}

template <class E>
__global__ void __launch_bounds__(kColumnThreads, kInterleavedBlocks)
    interleaved_backward(const __grid_constant__ ChannelNormBackward p, const __grid_constant__ InterleavedPlan plan,
                         const __grid_constant__ QueuePlan queue_plan, const __grid_constant__ Scratch scratch,
                         Phases phases) {
  constexpr int kSize = E::kSize;
  __shared__ ChannelBoard<kSize> board;
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    auto queue = E::template queue<kAhead>(p, queue_plan, walk.strand(plan.width).reversed(phases == Phases::kApply));
    const Affine<kSize> affine =
        affine_of(p, plan, walk, board, [&](int64_t set, int64_t) { return saved_statistics(p, set); });
    if (phases != Phases::kApply) {
      Chunk<kSize> own_d{}, own_dn{};
      queue.sweep([&](Spot<1> spot, const auto& inputs) {
        const auto terms = E::terms(p, inputs, affine);
        if (p.frozen) E::write_frozen_gradients(p, spot, terms.d, affine);
        unrolled<kSize>([&](int i) { own_d[i] += terms.d[i], own_dn[i] += terms.d[i] * terms.deviation[i]; });
      });
      queue.turn();
      board.pin({own_d, own_dn});
      walk.for_each_slab_column([&](int index, int64_t flat_column) {
        const int64_t channel = plan.channel_of(flat_column);
        const float rstd = saved_statistics(p, plan.set_width.divide(flat_column).quotient).y;
        const RawChunk<1> weight = p.weight.load_one(channel);
        float d = 0, dn = 0;
        walk.for_each_level(index, [&](int, int place) { d += board.planes[0][place], dn += board.planes[1][place]; });
        scratch.records[walk.part * plan.columns() + flat_column] =
            set_sums(p, d, dn * rstd, p.weight.value(weight, 1));
        if (!p.leaves_partial_rows()) return;
        const int64_t row = walk.part * p.shape.samples + plan.by_width.divide(flat_column).quotient;
        scratch.sums.leave(row, channel, p.shape.channels, d, dn * rstd);
      });
      if (phases == Phases::kMeasure) return;
      merge_own_sets(plan, walk, [&](const auto& merger) { merge_set(p, scratch, merger); });
      if (p.frozen) return;
    }

    if (!p.grad_x && !p.grad_residual) return await_copies<0>(0);
    if (!p.frozen) {
      walk.for_each_slab_column([&](int index, int64_t flat_column) {
        const float2 correction = scratch.corrections[plan.set_width.divide(flat_column).quotient];
        board.planes[0][index] = correction.x, board.planes[1][index] = correction.y;
      });
    }
    const Chunk<kSize> shift = board.chunk(0, walk.lane), tilt = board.chunk(1, walk.lane);
    queue.sweep([&](Spot<1> spot, const auto& inputs) { E::write_gradients(p, spot, inputs, affine, shift, tilt); });
  });
}

}  // namespace

void run_interleaved(const ChannelNormBackward& p, Launch& launch) {
  const ChannelShape& shape = p.shape;
  const InterleavedRecords<float2> records(p, launch);
  const Scratch scratch{records.data, launch.take<float2>(shape.sets()),
                        ChannelSums(p, records.most_parts * shape.samples, launch)};
  if (launch.sizing()) return;

  const InterleavedPlan plan(shape, widest_chunk(as_columns(shape).width, p), device_of(launch));
  with_elements(p, plan.chunk_size, [&](auto elements) {
    enqueue_interleaved<interleaved_backward<decltype(elements)>, merge_sums>(p, plan, kAhead, scratch, launch);
  });
  finish_column_sums({scratch.sums.plain, scratch.sums.times_n}, plan.parts * shape.samples, shape.channels, launch);
}

}  // namespace lightop::channel_norm::gpu
