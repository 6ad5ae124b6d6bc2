// The CPU's convolution tactics. All but the baseline need float32 activations and a result with channels innermost.
#pragma once

#include "conv/tactic.h"

namespace lightop::conv::LIGHTOP_ISA {

void conv_baseline(const ConvArgs& args, const ConvShape& shape, Launch& launch);

bool gemm_can_run(const ConvShape& shape);
void gemm_pixel_major(const ConvArgs& args, const ConvShape& shape, Launch& launch);
void gemm_channel_major(const ConvArgs& args, const ConvShape& shape, Launch& launch);

bool dot_products_can_run(const ConvShape& shape);
void dot_products(const ConvArgs& args, const ConvShape& shape, Launch& launch);

bool winograd_pays(const ConvShape& shape);
void winograd(const ConvArgs& args, const ConvShape& shape, Launch& launch);

bool depthwise_taps_can_run(const ConvShape& shape);
void depthwise_taps(const ConvArgs& args, const ConvShape& shape, Launch& launch);
bool depthwise_sliding_can_run(const ConvShape& shape);
void depthwise_sliding(const ConvArgs& args, const ConvShape& shape, Launch& launch);

}  // namespace lightop::conv::LIGHTOP_ISA
