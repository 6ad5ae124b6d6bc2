// One file for each dtype, so that they compile in parallel.
#include "softmax/gpu/resident.cuh"

namespace lightop::softmax::gpu {

template void enqueue_resident<LIGHTOP_BFLOAT16>(const SoftmaxForward&, const RowPlan&, const Launch&);
template void enqueue_resident<LIGHTOP_BFLOAT16>(const SoftmaxBackward&, const RowPlan&, const Launch&);

}  // namespace lightop::softmax::gpu
