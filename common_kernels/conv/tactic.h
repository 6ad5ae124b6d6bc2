// A tactic is one way to run a convolution.
#pragma once

#include <vector>

#include "conv/problem.h"
#include "runtime/launch.h"

namespace lightop {

struct Tactic {
  const char* name;
  void (*run)(const ConvArgs&, const ConvShape&, Launch&);
};

// `candidates` are those that can run this problem: the rule's choice first, and "baseline" last.
inline void run_tactic(const ConvArgs& args, const ConvShape& shape, Launch& launch,
                       const std::vector<Tactic>& candidates) {
  candidates.front().run(args, shape, launch);
}

}  // namespace lightop
