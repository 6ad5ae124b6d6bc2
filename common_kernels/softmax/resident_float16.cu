// One file for each dtype, so that they compile in parallel.
#include "softmax/resident.cuh"

namespace lightop::gpu {

template void enqueue_resident<LIGHTOP_FLOAT16>(const SoftmaxForward&, const RowPlan&, const Launch&);
template void enqueue_resident<LIGHTOP_FLOAT16>(const SoftmaxBackward&, const RowPlan&, const Launch&);

}  // namespace lightop::gpu
