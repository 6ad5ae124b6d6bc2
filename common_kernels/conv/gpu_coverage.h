// What the GPU's fast convolution kernels cover. The teller says the same.
#pragma once

#include "generated/conv_args.h"

namespace lightop::conv {

// Tensor-core tiles load 16 bytes at a time.
constexpr int kDenseChannelMultiple = 8;

inline bool has_fast_gpu_depthwise(int64_t channels, int64_t kernel_h, int64_t kernel_w, const ConvArgs& args) {
  return channels % 2 == 0 && kernel_h == kernel_w && (kernel_h == 3 || kernel_h == 5) &&
         args.stride_h == args.stride_w && args.stride_h <= 2 && args.dilation_h == 1 && args.dilation_w == 1;
}

}  // namespace lightop::conv
