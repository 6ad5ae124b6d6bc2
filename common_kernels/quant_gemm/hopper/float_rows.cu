#include "quant_gemm/hopper/warpgroup_tiles.cuh"

namespace lightop::gpu {

template void enqueue_warpgroup_tiles<Form::kW4Float16>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4Bfloat16>(const Product&, int, int, const Launch&);

}  // namespace lightop::gpu
