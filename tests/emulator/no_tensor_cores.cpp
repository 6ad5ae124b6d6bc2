// CUTLASS's kernels are not emulated, so dense convolutions take the baseline.
#include "conv/tactic.h"

namespace lightop::gpu {

void add_dense_tactics(const ConvArgs&, const ConvShape&, const Launch&, std::vector<Tactic>&) {}

}  // namespace lightop::gpu
