// Lists the CPU tactics that can run a convolution, with the likely fastest first.
#include "conv/cpu/tactics.h"
#include "simd/vec.h"

namespace lightop::conv::LIGHTOP_ISA {
namespace {

constexpr Tactic kBaseline{"baseline", conv_baseline};
constexpr Tactic kPixelMajor{"pixel_major", gemm_pixel_major}, kChannelMajor{"channel_major", gemm_channel_major};
constexpr Tactic kDots{"dot_products", dot_products};
constexpr Tactic kSliding{"depthwise_sliding", depthwise_sliding}, kTaps{"depthwise_taps", depthwise_taps};

bool suits_vector_kernels(const ConvArgs& args) {
  return args.x.dtype() == LIGHTOP_FLOAT32 && args.y.dtype() == LIGHTOP_FLOAT32 && args.x.elements() > 0 &&
         (args.channel_axis != 1 || args.channels_last);
}

// Pixel-major reads all the weights for every few pixels, so they must stay in the second-level cache.
bool prefers_pixel_major(const ConvShape& shape) {
  // Processors with AVX-512 have at least a megabyte of it.
  constexpr int64_t kCachedWeights = (lightop::LIGHTOP_ISA::kLanes == 16 ? 128 : 48) << 10, kFewPixels = 24;
  return shape.out_channels * shape.taps() * shape.group_in_channels() <= kCachedWeights &&
         shape.out_pixels() >= kFewPixels;
}

std::vector<Tactic> candidates(const ConvArgs& args, const ConvShape& shape) {
  if (!suits_vector_kernels(args)) return {kBaseline};
  if (depthwise_sliding_can_run(shape)) return {kSliding, kTaps, kBaseline};
  if (depthwise_taps_can_run(shape)) return {kTaps, kBaseline};
  if (!gemm_can_run(shape)) return {kBaseline};
  if (dot_products_can_run(shape)) return {kDots, kPixelMajor, kChannelMajor, kBaseline};
  if (prefers_pixel_major(shape)) return {kPixelMajor, kChannelMajor, kBaseline};
  return {kChannelMajor, kPixelMajor, kBaseline};
}

}  // namespace

void conv(const ConvArgs& args, Launch& launch) {
  const ConvShape shape(args);
  if (shape.is_empty()) return;
  // No tactic, because tuning must not give its larger error to a call that has not allowed it.
  if (args.winograd && suits_vector_kernels(args) && winograd_pays(shape)) return winograd(args, shape, launch);
  run_tactic(args, shape, launch, candidates(args, shape));
}

}  // namespace lightop::conv::LIGHTOP_ISA
