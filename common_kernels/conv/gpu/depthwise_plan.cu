// How a depthwise convolution is split to suit its size, and the tactics that vary that.
#include "conv/gpu/depthwise.cuh"

namespace lightop::conv::gpu {

extern template void enqueue_depthwise<LIGHTOP_FLOAT32>(const DenseConv&, const Filter&, const DepthwisePlan&,
                                                        const Launch&);
extern template void enqueue_depthwise<LIGHTOP_FLOAT16>(const DenseConv&, const Filter&, const DepthwisePlan&,
                                                        const Launch&);
extern template void enqueue_depthwise<LIGHTOP_BFLOAT16>(const DenseConv&, const Filter&, const DepthwisePlan&,
                                                         const Launch&);

namespace {

struct Split {
  int lanes;
  int64_t bands;
};

DepthwisePlan plan_for(const ConvShape& shape, DepthwiseShare share, Split split) {
  const int band_rows = ceil_div(shape.out_height, std::max<int64_t>(split.bands, 1));
  const int64_t across = ceil_div(shape.out_width, share.columns()), bands = ceil_div(shape.out_height, band_rows);
  return {share,
          split.lanes,
          kDepthwiseThreads / split.lanes,
          band_rows,
          Divisor(ceil_div(shape.out_channels, split.lanes * share.channels)),
          Divisor(across),
          Divisor(bands),
          shape.batch * bands * across};
}

// In rows that the busiest multiprocessor walks. Each band repeats the set-up and the rows that it shares with the
// next, and fewer than three blocks cannot keep a multiprocessor busy.
float estimated_cost(const DepthwisePlan& plan, const DeviceInfo& device) {
  constexpr float kSetUpRows = 1.5f;
  const int64_t blocks = ceil_div(plan.tasks(), device.multiprocessors);
  return (plan.band_rows + (plan.share.kernel - 1) / plan.share.stride + kSetUpRows) *
         (blocks > kDepthwiseBlocks ? round_up(blocks, kDepthwiseBlocks) : std::max<int64_t>(blocks, 3));
}

// Tries the widest few equal slabs, each with as many bands as just fill some waves of blocks.
Split best_split(const ConvShape& shape, DepthwiseShare share, int chunk_bytes, const DeviceInfo& device) {
  constexpr int kSlabCounts = 4, kSectorBytes = 32;
  constexpr float kSharedSectorCost = 1.03f;
  const int64_t chunks = shape.out_channels / share.channels, fewest_slabs = ceil_div(chunks, kMostDepthwiseLanes);
  Split best{};
  float least_cost = INFINITY;
  for (int64_t slabs = fewest_slabs; slabs < fewest_slabs + kSlabCounts; ++slabs) {
    const int lanes = slabs == 1 ? chunks : round_up(ceil_div(chunks, slabs), 16 / chunk_bytes);
    if (slabs > 1 && lanes * chunk_bytes < 2 * kSectorBytes) break;
    const DepthwisePlan whole = plan_for(shape, share, {lanes, 1});
    for (const int blocks : {kDepthwiseBlocks - 1, kDepthwiseBlocks, 2 * kDepthwiseBlocks, 4 * kDepthwiseBlocks}) {
      const Split split{
          lanes, std::max<int64_t>(blocks * device.multiprocessors / whole.slabs * whole.depth / whole.strips, 1)};
      const bool shares_sectors = slabs > 1 && lanes * chunk_bytes % kSectorBytes != 0;
      const float cost =
          estimated_cost(plan_for(shape, share, split), device) * (shares_sectors ? kSharedSectorCost : 1);
      if (cost < least_cost) least_cost = cost, best = split;
    }
  }
  return best;
}

// It takes kBandHalves / 2 times as many bands as the rule would.
template <int kChannels, int kBandHalves>
void run_depthwise(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  const DenseConv p(args, shape, launch);
  Filter filter(args);
  if (filter.lanes != 1) {
    filter.data = filter_rows(args, shape, launch);
    filter.panel_stride = shape.taps(), filter.row_stride = shape.kernel_w, filter.column_stride = filter.lanes = 1;
  }
  if (launch.sizing()) return;
  const DepthwiseShare share{static_cast<int>(shape.kernel_h), static_cast<int>(shape.stride_h), kChannels};
  const Split split = best_split(shape, share, kChannels * float_bytes(args.x.dtype()), device_of(launch));
  const DepthwisePlan plan =
      plan_for(shape, share, {split.lanes, std::min(split.bands, shape.out_height) * kBandHalves / 2});
  with_constant<Dtype{LIGHTOP_FLOAT32}, Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(
      args.x.dtype(), [&](auto dtype) { enqueue_depthwise<dtype()>(p, filter, plan, launch); });
}

}  // namespace

void add_depthwise_tactics(const ConvArgs& args, const ConvShape& shape, int alignment, std::vector<Tactic>& tactics) {
  if (shape.out_pixels() * ceil_div(shape.out_channels, 2 * kMostDepthwiseLanes) > kMostConvExtent)
    return;  // for the grid
  if (!has_fast_gpu_depthwise(shape.out_channels, shape.kernel_h, shape.kernel_w, args)) return;
  auto fits = [&](int channels) {
    return shape.out_channels % channels == 0 && alignment >= channels * float_bytes(args.x.dtype());
  };
  if (!fits(2)) return;
  tactics.insert(
      tactics.end(),
      {{"pairs", run_depthwise<2, 2>}, {"pairs_short", run_depthwise<2, 4>}, {"pairs_long", run_depthwise<2, 1>}});
  if (shape.kernel_h != 3 || !fits(4)) return;
  // On a small image, loading twice the weights costs a thread more than it saves.
  constexpr int kSmallImage = 40 * 40;
  tactics.insert(
      shape.height * shape.width < kSmallImage ? tactics.end() : tactics.begin(),
      {{"quads", run_depthwise<4, 2>}, {"quads_short", run_depthwise<4, 4>}, {"quads_long", run_depthwise<4, 1>}});
}

}  // namespace lightop::conv::gpu
