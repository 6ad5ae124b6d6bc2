// A tactic is one way to run a convolution.
#pragma once

#include <vector>

#include "conv/problem.h"
#include "runtime/launch.h"
#include "runtime/tuning.h"

namespace lightop::conv {

struct Tactic {
  const char* name;
  void (*run)(const ConvArgs&, const ConvShape&, Launch&);
};

// `candidates` are those that can run this problem: the rule's choice first, and "baseline" last.
// The first runs, unless tuning has chosen another.
inline void run_tactic(const ConvArgs& args, const ConvShape& shape, Launch& launch,
                       const std::vector<Tactic>& candidates) {
  size_t chosen = 0;
  if (tuning::has_a_say()) {
    std::vector<const char*> names;
    for (const Tactic& tactic : candidates) names.push_back(tactic.name);
    const int64_t lanes = args.packed ? args.packed.size(4) : 0;
    const tuning::Fields fields = {{"batch", shape.batch},
                                   {"height", shape.height},
                                   {"width", shape.width},
                                   {"in", shape.in_channels},
                                   {"out", shape.out_channels},
                                   {"out_height", shape.out_height},
                                   {"out_width", shape.out_width},
                                   {"kernel_h", shape.kernel_h},
                                   {"kernel_w", shape.kernel_w},
                                   {"stride_h", shape.stride_h},
                                   {"stride_w", shape.stride_w},
                                   {"pad_top", shape.pad_top},
                                   {"pad_left", shape.pad_left},
                                   {"dilation_h", shape.dilation_h},
                                   {"dilation_w", shape.dilation_w},
                                   {"groups", shape.groups},
                                   {"lanes", lanes},
                                   {"residual", static_cast<bool>(args.residual)}};
    chosen = tuning::choose("conv", args.x.dtype(), fields, launch.context(), names);
  }
  candidates[chosen].run(args, shape, launch);
}

}  // namespace lightop::conv
