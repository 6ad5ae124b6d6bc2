// A HIP build has no tensor-core tiles, which leaves a dense convolution the baseline.
#include "conv/tactic.h"

namespace lightop::conv::gpu {

void add_dense_tactics(const ConvArgs&, const ConvShape&, const Launch&, std::vector<Tactic>&) {}

}  // namespace lightop::conv::gpu
