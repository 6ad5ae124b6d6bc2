// A convolution's inputs in the forms that the CPU's vector kernels read. Each function gives the caller's own memory
// if that will do, and otherwise makes a copy in the workspace, unless the launch is only sizing.
#pragma once

#include "conv/problem.h"
#include "runtime/launch.h"

namespace lightop::conv::LIGHTOP_ISA {

// The same for every instruction set, so that packed weights can be saved.
constexpr int64_t kPanelLanes = 16;

// The weight as float32 [groups, panels of a group, kh, kw, in / groups, kPanelLanes]. `groups` is 1 to let panels
// run across the convolution's groups.
const float* weight_panels(const ConvArgs& args, const ConvShape& shape, int64_t groups, Launch& launch);

// A float32 activation as dense NHWC. Null if it is absent.
const float* dense_nhwc(const ConvArgs& args, const Tensor& tensor, Launch& launch);

// x as dense NHWC with its padding written out, so that every window lies inside it.
struct PaddedImage {
  PaddedImage(const ConvArgs& args, const ConvShape& shape, Launch& launch);

  static bool needs_copy(const ConvShape& shape) {
    return shape.pad_top > 0 || shape.pad_left > 0 || shape.rows_reached() > shape.height ||
           shape.columns_reached() > shape.width;
  }

  const float* data;
  int64_t height, width;
};

}  // namespace lightop::conv::LIGHTOP_ISA
