// One file for each dtype, so that they compile in parallel.
#include "row_norm/gpu/resident_backward.cuh"
#include "row_norm/gpu/resident_forward.cuh"

namespace lightop::row_norm::gpu {

template void enqueue_resident<kMixedDtypes>(const RowNormForward&, const RowPlan&, const Launch&);
template void enqueue_resident<kMixedDtypes>(const RowNormBackward&, const RowPlan&, const Launch&);

}  // namespace lightop::row_norm::gpu
