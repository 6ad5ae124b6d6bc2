// Lists the CPU tactics that can run a convolution, with the likely fastest first.
#include "conv/cpu.h"

namespace lightop::LIGHTOP_ISA {

void conv(const ConvArgs& args, Launch& launch) {
  const ConvShape shape(args);
  if (shape.is_empty()) return;
  run_tactic(args, shape, launch, {{"baseline", conv_baseline}});
}

}  // namespace lightop::LIGHTOP_ISA
