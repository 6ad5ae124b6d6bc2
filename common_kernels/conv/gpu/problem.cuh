// A convolution as the GPU's fast kernels see it, and its tactics.
#pragma once

#include "conv/gpu_coverage.h"
#include "conv/tactic.h"
#include "gpu/chunk_build.cuh"
#include "gpu/math.cuh"

namespace lightop::conv::gpu {

using namespace lightop::gpu;

// The fast kernels count pixels, and taps times channels, in 32 bits.
constexpr int64_t kMostConvExtent = 1 << 30;

// Activations are dense NHWC, of one dtype.
struct DenseConv {
  // Enqueues the copies that x and the residual need, unless the launch is only sizing.
  DenseConv(const ConvArgs& args, const ConvShape& shape, Launch& launch);

  // Past the last channel it repeats the last.
  LIGHTOP_DEVICE float bias_at(int channel) const { return bias.value(bias.load_one(min(channel, out_channels - 1))); }

  // These kernels are short of instruction slots.
  template <int kSize>
  LIGHTOP_DEVICE Chunk<kSize> activate(Chunk<kSize> z) const {
    if (act != Act::kSilu) return activated(OtherActivations{}, act, z, act_param).value;
    unrolled<kSize>([&](int i) { z[i] = silu(z[i]); });
    return z;
  }

  // The usual ones first.
  using OtherActivations = Choices<Act::kRelu, Act::kIdentity, Act::kRelu6, Act::kHardswish, Act::kClippedRelu,
                                   Act::kLeakyRelu, Act::kSoftrelu, Act::kAbs, Act::kPower, Act::kSigmoid, Act::kTanh,
                                   Act::kGelu, Act::kGeluTanh, Act::kHardsigmoid>;
  static_assert(OtherActivations::kCount + 1 == EveryAct::kCount);

  const char *x, *residual;
  char* y;
  Vector bias;
  Act act;
  float act_param;
  int height, width, in_channels, out_height, out_width, out_channels;
  int pad_top, pad_left;
};

// Each appends the tactics that can run the problem, best first. The activations must suit a DenseConv, and be
// aligned to `alignment` bytes.
void add_depthwise_tactics(const ConvArgs& args, const ConvShape& shape, int alignment, std::vector<Tactic>& tactics);
void add_dense_tactics(const ConvArgs& args, const ConvShape& shape, const Launch& launch,
                       std::vector<Tactic>& tactics);

// Right for every call, and slow.
void conv_baseline(const ConvArgs& args, const ConvShape& shape, Launch& launch);

// The weight as dense [out, kh, kw, in / groups]: in place if it lies so, else copied into the workspace.
const char* filter_rows(const ConvArgs& args, const ConvShape& shape, Launch& launch);
bool has_filter_rows(const Filter& filter, const ConvShape& shape);

}  // namespace lightop::conv::gpu
