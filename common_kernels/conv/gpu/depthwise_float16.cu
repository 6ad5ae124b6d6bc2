// One file for each dtype, so that they compile in parallel.
#include "conv/gpu/depthwise.cuh"

namespace lightop::conv::gpu {

template void enqueue_depthwise<LIGHTOP_FLOAT16>(const DenseConv&, const Filter&, const DepthwisePlan&, const Launch&);

}  // namespace lightop::conv::gpu
