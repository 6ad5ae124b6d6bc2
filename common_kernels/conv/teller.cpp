// Which convolutions the fast kernels cover, and when the rewrites of a framework's own convolutions pay.
#include "runtime/teller.h"

#include "conv/gpu_coverage.h"
#include "conv/problem.h"
#include "runtime/gpu_features.h"
#include "runtime/inference.h"

namespace lightop::conv {
namespace {

// What a convolution's weight says about it, in either form.
struct FilterFacts {
  explicit FilterFacts(const ConvArgs& args)
      : dtype((args.packed ? args.packed : args.weight).dtype()),
        out_channels(args.packed ? args.out_channels : extent_if_known(args.weight, 0)),
        group_channels(args.packed ? extent_if_known(args.packed, 3) : extent_if_known(args.weight, 1)),
        is_depthwise(group_channels == 1 && out_channels == args.groups) {}

  bool has_known_channels() const { return out_channels != LIGHTOP_UNKNOWN && group_channels != LIGHTOP_UNKNOWN; }

  Dtype dtype;
  int64_t out_channels, group_channels;
  bool is_depthwise;
};

// Padding aside. A size that is not known counts as large.
bool has_few_output_pixels(const ConvArgs& args) {
  constexpr int64_t kFewPixels = 128;
  const int row_axis = args.channel_axis == 1 ? 2 : 1;
  const int64_t batch = extent_if_known(args.x, 0), height = extent_if_known(args.x, row_axis),
                width = extent_if_known(args.x, row_axis + 1);
  if (batch == LIGHTOP_UNKNOWN || height == LIGHTOP_UNKNOWN || width == LIGHTOP_UNKNOWN) return false;
  return batch * ceil_div(height, args.stride_h) * ceil_div(width, args.stride_w) < kFewPixels;
}

// The limits are where oneDNN overtakes the AVX2 kernels on Zen 3.
Verdict judge_cpu_conv(const ConvArgs& args) {
  constexpr int64_t kMostDepthwiseTaps = 17 * 17, kMostWeightsToPackForFewPixels = 1 << 14;
  if (args.x.dtype() != LIGHTOP_FLOAT32) return unsupported("the CPU's convolution kernels take float32 only");
  const FilterFacts filter(args);
  if (filter.is_depthwise) {
    const Tensor& weight = args.packed ? args.packed : args.weight;
    const int row_axis = args.packed ? 1 : 2;
    if (extent_if_known(weight, row_axis) * extent_if_known(weight, row_axis + 1) <= kMostDepthwiseTaps)
      return kCovered;
    return unprofitable("on the CPU a depthwise convolution is fast only up to 17x17");
  }
  if (args.weight && elements_if_known(args.weight) > kMostWeightsToPackForFewPixels && has_few_output_pixels(args)) {
    return unprofitable("too few pixels to repay packing the weight on every call");
  }
  return kCovered;
}

Verdict judge_cuda_conv(const ConvArgs& args) {
  const FilterFacts filter(args);
  if (!filter.has_known_channels()) return unsupported("the weight's channel counts are not known");
  if (scales_result(args)) return unprofitable("on CUDA only the slow baseline takes out_scale and out_shift");
  if (filter.is_depthwise) {
    const Tensor& weight = args.packed ? args.packed : args.weight;
    const int64_t rows = extent_if_known(weight, args.packed ? 1 : 2),
                  columns = extent_if_known(weight, args.packed ? 2 : 3);
    if (has_fast_gpu_depthwise(filter.out_channels, rows, columns, args)) return kCovered;
    return unprofitable(
        "on CUDA a depthwise convolution is fast only at 3x3 or 5x5, stride 1 or 2, undilated, with an even number "
        "of channels");
  }
  if (!kHasTensorCores) return unsupported("in a HIP build a convolution must be depthwise");
  if (args.groups != 1) return unsupported("on CUDA a grouped convolution must be depthwise");
  if (args.x.dtype() == LIGHTOP_FLOAT32) return unsupported("on CUDA a dense convolution must be float16 or bfloat16");
  if (filter.dtype != args.x.dtype()) return unsupported("on CUDA a dense convolution's weight must have x's dtype");
  if (filter.group_channels % kDenseChannelMultiple != 0 || filter.out_channels % kDenseChannelMultiple != 0) {
    return unsupported("on CUDA a dense convolution's input and output channels must be multiples of 8");
  }
  return kCovered;
}

const Rule<ConvArgs> kRule([](const ConvArgs& args, int32_t device) {
  if (args.channel_axis == 1 && !args.channels_last) {
    return unsupported("the convolution kernels need channels innermost: NHWC, or channels_last");
  }
  if (args.x.dtype() == LIGHTOP_UNKNOWN) return unsupported("the dtype of x is not known");
  if (args.residual && args.residual.dtype() != args.x.dtype()) return unsupported("the residual must have x's dtype");
  return device == LIGHTOP_CUDA ? judge_cuda_conv(args) : judge_cpu_conv(args);
});

// oneDNN repacks a weight on every call, which for a few pixels can take longer than the arithmetic. Then the weight
// can go in as the image, and the patches as the filters, if both of these are reached.
//
// In elements. A smaller weight is repacked into memory that the allocator kept, and so without page faults.
const BreakEven kSwappedWeight("swapped_conv_weight", [](const Setting& setting) -> int64_t {
  return setting.device == LIGHTOP_CPU ? 1 << 22 : kNever;
});
// In filters for each pixel. Patches are gathered and then repacked, so they must be much the smaller operand.
const BreakEven kSwappedFilters("swapped_conv_filters", [](const Setting& setting) -> int64_t {
  return setting.device == LIGHTOP_CPU ? 4 : kNever;
});

// Leaving a model's images contiguous instead of channels last, in filters of its widest convolution. In backward,
// oneDNN takes longer to repack a channels-last weight.
const BreakEven kContiguousImages("contiguous_images", [](const Setting& setting) -> int64_t {
  return setting.device == LIGHTOP_CPU && setting.training ? 129 : kNever;
});

}  // namespace
}  // namespace lightop::conv
