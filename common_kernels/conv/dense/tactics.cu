// The tactics of a dense convolution, one for each tile, and the rule that ranks them.
#include "conv/dense/tiles.h"
#include "gpu/launch.cuh"

namespace lightop::gpu {
namespace {

// Its limit tells whether the code that a device loads has wgmma, which PTX for later cards does not.
constexpr int kThreadsWithWarpgroups = 64;
__global__ void __launch_bounds__(LIGHTOP_HAS_WARPGROUPS ? kThreadsWithWarpgroups : kWarpSize) probe() {}

bool has_warpgroups(const Launch& launch) {
  static std::atomic<int> limits[kMaxDevices];
  device_of(launch);  // checks the index
  std::atomic<int>& limit = limits[launch.context().device_index];
  if (limit == 0) {
    const DeviceGuard guard(launch.context());
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, probe), "querying a kernel");
    limit = code.maxThreadsPerBlock;
  }
  return limit == kThreadsWithWarpgroups;
}

template <int kRows, int kColumns, bool kByWarpgroups>
void run_tiles(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  const ImplicitGemm p(args, shape, launch);
  if (launch.sizing()) return;
  const auto enqueue_gemm = args.x.dtype() == LIGHTOP_FLOAT16 ? enqueue_implicit_gemm<LIGHTOP_FLOAT16>
                                                              : enqueue_implicit_gemm<LIGHTOP_BFLOAT16>;
  enqueue_gemm(p, {kRows, kColumns, kByWarpgroups}, launch);
}

struct TileTactic {
  TileShape tile;
  Tactic tactic;
};

template <int kRows, int kColumns, bool kByWarpgroups>
constexpr TileTactic tile_tactic(const char* name) {
  return {{kRows, kColumns, kByWarpgroups}, {name, run_tiles<kRows, kColumns, kByWarpgroups>}};
}

constexpr TileTactic kTiles[] = {
    tile_tactic<128, 128, true>("wgmma_128x128"), tile_tactic<128, 64, true>("wgmma_128x64"),
    tile_tactic<64, 128, true>("wgmma_64x128"),   tile_tactic<64, 64, true>("wgmma_64x64"),
    tile_tactic<128, 128, false>("mma_128x128"),  tile_tactic<64, 64, false>("mma_64x64"),
};

// In cycles of the busiest multiprocessor. A step is bound by its loads from L2.
int64_t estimated_cost(TileShape tile, const ConvShape& shape, const DeviceInfo& device) {
  const int64_t tiles = ceil_div(shape.out_pixels(), tile.rows) * ceil_div(shape.out_channels, tile.columns);
  const int64_t steps = ceil_div(shape.taps() * shape.in_channels, kTileDepth);
  const int64_t per_tile = steps * 3 * (tile.rows + tile.columns) + tile.rows * tile.columns / 8 + 300;
  return ceil_div(tiles, device.multiprocessors) * per_tile * (tile.by_warpgroups ? 1 : 2);
}

}  // namespace

ImplicitGemm::ImplicitGemm(const ConvArgs& args, const ConvShape& shape, Launch& launch)
    : DenseConv(args, shape, launch),
      filter(filter_rows(args, shape, launch)),
      pixels(shape.out_pixels()),
      depth(shape.taps() * shape.in_channels),
      steps(ceil_div(depth, kTileDepth)),
      kernel_w(shape.kernel_w),
      stride_h(shape.stride_h),
      stride_w(shape.stride_w),
      dilation_h(shape.dilation_h),
      dilation_w(shape.dilation_w),
      through_l1(0),
      by_out_height(out_height),
      by_out_width(out_width),
      by_in_channels(in_channels),
      by_kernel_w(kernel_w) {}

void add_dense_tactics(const ConvArgs& args, const ConvShape& shape, const Launch& launch,
                       std::vector<Tactic>& tactics) {
  const Filter filter(args);
  if (args.x.dtype() == LIGHTOP_FLOAT32 || filter.dtype != args.x.dtype()) return;
  if (shape.in_channels % kDenseChannelMultiple != 0 || shape.out_channels % kDenseChannelMultiple != 0) return;
  if (!launch.sizing() && has_filter_rows(filter, shape) && !is_aligned(filter.data, 16)) return;

  std::vector<TileTactic> ranked;
  std::copy_if(std::begin(kTiles), std::end(kTiles), std::back_inserter(ranked),
               [&](const TileTactic& each) { return !each.tile.by_warpgroups || has_warpgroups(launch); });
  auto cost = [&](const TileTactic& each) { return estimated_cost(each.tile, shape, device_of(launch)); };
  std::stable_sort(ranked.begin(), ranked.end(),
                   [&](const TileTactic& a, const TileTactic& b) { return cost(a) < cost(b); });
  for (const TileTactic& each : ranked) tactics.push_back(each.tactic);
}

}  // namespace lightop::gpu
