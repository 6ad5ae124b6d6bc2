// How a depthwise convolution is split to suit its size, and the tactics that vary that.
#include "conv/depthwise.cuh"

namespace lightop::gpu {

extern template void enqueue_depthwise<LIGHTOP_FLOAT32>(const DenseConv&, const Filter&, const DepthwisePlan&,
                                                        const Launch&);
extern template void enqueue_depthwise<LIGHTOP_FLOAT16>(const DenseConv&, const Filter&, const DepthwisePlan&,
                                                        const Launch&);
extern template void enqueue_depthwise<LIGHTOP_BFLOAT16>(const DenseConv&, const Filter&, const DepthwisePlan&,
                                                         const Launch&);

namespace {

// The slab that leaves the fewest threads idle, among those of whole memory sectors.
int lanes_for(int64_t chunks, int chunk_bytes) {
  constexpr int kSectorBytes = 32;
  auto busy = [&](int lanes) { return 1.f * chunks / round_up(chunks, lanes) * (kDepthwiseThreads / lanes * lanes); };
  if (chunks <= kMostDepthwiseLanes && busy(chunks) > 0.9f * kDepthwiseThreads) return chunks;
  int best = kMostDepthwiseLanes;
  for (int lanes = best; lanes * chunk_bytes >= 2 * kSectorBytes; lanes -= kSectorBytes / chunk_bytes) {
    if (busy(lanes) > busy(best)) best = lanes;
  }
  return best;
}

DepthwisePlan plan_with_bands(const ConvShape& shape, DepthwiseShare share, int lanes, int64_t most_bands) {
  const int band_rows = ceil_div(shape.out_height, std::max<int64_t>(most_bands, 1));
  const int64_t across = ceil_div(shape.out_width, share.columns()), bands = ceil_div(shape.out_height, band_rows);
  return {share,
          lanes,
          kDepthwiseThreads / lanes,
          band_rows,
          Divisor(ceil_div(shape.out_channels, lanes * share.channels)),
          Divisor(across),
          Divisor(bands),
          shape.batch * bands * across};
}

// Short bands fill the GPU, but each repeats the set-up and the rows that it shares with the next.
int64_t best_band_count(const ConvShape& shape, DepthwiseShare share, int lanes, const DeviceInfo& device) {
  constexpr float kSetUpRows = 1.5f;
  const int64_t resident = kDepthwiseBlocks * device.multiprocessors;
  int64_t best = 1;
  float least_cost = INFINITY;
  for (int64_t bands = 1; bands <= shape.out_height; bands += 1 + bands / 8) {
    const DepthwisePlan plan = plan_with_bands(shape, share, lanes, bands);
    const float rows = plan.band_rows + (share.kernel - 1) / share.stride + kSetUpRows;
    // Blocks take turns on a multiprocessor, but fewer than three cannot keep it busy.
    const float cost =
        rows * (plan.tasks() > resident ? ceil_div(plan.tasks(), resident) * kDepthwiseBlocks
                                        : std::max<int64_t>(ceil_div(plan.tasks(), device.multiprocessors), 3));
    if (cost < least_cost) least_cost = cost, best = bands;
    if (plan.tasks() > 8 * resident) break;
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
  const int lanes = lanes_for(shape.out_channels / kChannels, kChannels * float_bytes(args.x.dtype()));
  const DepthwisePlan plan =
      plan_with_bands(shape, share, lanes, best_band_count(shape, share, lanes, device_of(launch)) * kBandHalves / 2);
  with_constant<Dtype{LIGHTOP_FLOAT32}, Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(
      args.x.dtype(), [&](auto dtype) { enqueue_depthwise<dtype()>(p, filter, plan, launch); });
}

}  // namespace

void add_depthwise_tactics(const ConvArgs& args, const ConvShape& shape, int alignment, std::vector<Tactic>& tactics) {
  if (!has_fast_gpu_depthwise(shape.out_channels, shape.kernel_h, shape.kernel_w, args)) return;
  auto fits = [&](int channels) {
    return shape.out_channels % channels == 0 && alignment >= channels * float_bytes(args.x.dtype());
  };
  if (shape.kernel_h == 3 && fits(4)) {
    tactics.insert(
        tactics.end(),
        {{"quads", run_depthwise<4, 2>}, {"quads_short", run_depthwise<4, 4>}, {"quads_long", run_depthwise<4, 1>}});
  }
  if (fits(2)) {
    tactics.insert(
        tactics.end(),
        {{"pairs", run_depthwise<2, 2>}, {"pairs_short", run_depthwise<2, 4>}, {"pairs_long", run_depthwise<2, 1>}});
  }
}

}  // namespace lightop::gpu
