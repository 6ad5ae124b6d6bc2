// The tactics of a dense convolution, one for each tile, and the rule that ranks them.
#include "conv/sm90/tensor_maps.h"
#include "gpu/launch.cuh"

namespace lightop::conv::gpu {
namespace {

template <int kRows, int kColumns, bool kByWarpgroups>
void run_tiles(const ConvArgs& args, const ConvShape& shape, Launch& launch) {
  ImplicitGemm p(args, shape, launch);
  if (launch.sizing()) return;
  p.column_tiles = ShortDivisor(ceil_div(p.out_channels, kColumns));
  p.tiles = ceil_div(p.pixels, kRows) * p.column_tiles.value;
  with_constant<Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(args.x.dtype(), [&](auto dtype) {
    constexpr Dtype kDtype = decltype(dtype)::value;
    (kByWarpgroups ? enqueue_warpgroup_tiles<kDtype> : enqueue_warp_tiles<kDtype>)(p, {kRows, kColumns, kByWarpgroups},
                                                                                   launch);
  });
}

struct TileTactic {
  TileShape tile;
  Tactic tactic;
  int step_cycles, finishing_cycles;  // as measured on an H100
};

template <int kRows, int kColumns, bool kByWarpgroups>
constexpr TileTactic tile_tactic(const char* name, int step_cycles, int finishing_cycles) {
  return {{kRows, kColumns, kByWarpgroups},
          {name, run_tiles<kRows, kColumns, kByWarpgroups>},
          step_cycles,
          finishing_cycles};
}

constexpr TileTactic kTiles[] = {
    tile_tactic<128, 128, true>("wgmma_128x128", 585, 3600),
    tile_tactic<128, 64, true>("wgmma_128x64", 400, 900),
    tile_tactic<64, 128, true>("wgmma_64x128", 355, 1100),
    tile_tactic<64, 64, true>("wgmma_64x64", 280, 500),
    tile_tactic<128, 128, false>("mma_128x128", 1000, 2300),
    tile_tactic<64, 64, false>("mma_64x64", 350, 600),
    // For layers, such as MobileNet's, whose filters would leave much of those tiles empty.
    tile_tactic<128, 96, false>("mma_128x96", 800, 2100),
    tile_tactic<128, 80, false>("mma_128x80", 1150, 1000),
    tile_tactic<128, 48, false>("mma_128x48", 700, 1000),
};

// In cycles of the busiest multiprocessor.
int64_t estimated_cost(const TileTactic& each, const ConvShape& shape, const DeviceInfo& device) {
  // The copy engine takes each tap by itself, and is slow at rows that end part-way.
  constexpr int kPartialRowCycles = 6;
  const TileShape& tile = each.tile;
  const int64_t tiles = ceil_div(shape.out_pixels(), tile.rows) * ceil_div(shape.out_channels, tile.columns);
  const int partial_step = shape.in_channels % kTileDepth == 0 ? 0 : kPartialRowCycles * (tile.rows + tile.columns);
  const int64_t multiplying = tile.by_warpgroups
                                  ? shape.taps() * (shape.in_channels / kTileDepth * each.step_cycles + partial_step)
                                  : ceil_div(shape.taps() * shape.in_channels, kTileDepth) * each.step_cycles;
  // A persistent grid's last round lands unevenly, since blocks keep their multiprocessors.
  const int64_t even_share = ceil_div(tiles, device.multiprocessors),
                sharing = tile.by_warpgroups ? warpgroup_blocks(tile) : 1;
  const int64_t worst_share = even_share > sharing ? round_up(even_share, sharing) : even_share;
  return (even_share + worst_share) * (multiplying + each.finishing_cycles) / 2;
}

}  // namespace

ImplicitGemm::ImplicitGemm(const ConvArgs& args, const ConvShape& shape, Launch& launch)
    : DenseConv(args, shape, launch),
      filter(filter_rows(args, shape, launch)),
      samples(shape.batch),
      pixels(shape.out_pixels()),
      depth(shape.taps() * shape.in_channels),
      kernel_h(shape.kernel_h),
      kernel_w(shape.kernel_w),
      stride_h(shape.stride_h),
      stride_w(shape.stride_w),
      dilation_h(shape.dilation_h),
      dilation_w(shape.dilation_w),
      by_out_height(out_height),
      by_out_width(out_width),
      by_in_channels(in_channels),
      by_kernel_w(kernel_w) {}

void add_dense_tactics(const ConvArgs& args, const ConvShape& shape, const Launch& launch,
                       std::vector<Tactic>& tactics) {
  const Filter filter(args);
  if (args.x.dtype() == LIGHTOP_FLOAT32 || filter.dtype != args.x.dtype()) return;
  if (shape.in_channels % kDenseChannelMultiple != 0 || shape.out_channels % kDenseChannelMultiple != 0) return;
  if (ceil_div(shape.out_pixels(), 64) * ceil_div(shape.out_channels, 64) > kMostConvExtent) return;
  if (!launch.sizing() && has_filter_rows(filter, shape) && !is_aligned(filter.data, 16)) return;

  const bool takes_warpgroups = has_warpgroups(launch) && fits_tensor_maps(shape);
  std::vector<TileTactic> ranked;
  std::copy_if(std::begin(kTiles), std::end(kTiles), std::back_inserter(ranked),
               [&](const TileTactic& each) { return !each.tile.by_warpgroups || takes_warpgroups; });
  auto cost = [&](const TileTactic& each) { return estimated_cost(each, shape, device_of(launch)); };
  std::stable_sort(ranked.begin(), ranked.end(),
                   [&](const TileTactic& a, const TileTactic& b) { return cost(a) < cost(b); });
  for (const TileTactic& each : ranked) tactics.push_back(each.tactic);
}

}  // namespace lightop::conv::gpu
