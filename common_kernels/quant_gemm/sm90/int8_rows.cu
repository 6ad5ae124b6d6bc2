#include "quant_gemm/sm90/warpgroup_tiles.cuh"

namespace lightop::quant_gemm::gpu {

template void enqueue_warpgroup_tiles<Form::kW8A8>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4A8>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4A8Grouped>(const Product&, int, int, const Launch&);

}  // namespace lightop::quant_gemm::gpu
