#include "quant_gemm/sm90/warpgroup_tiles.cuh"

namespace lightop::quant_gemm::gpu {

template void enqueue_warpgroup_tiles<Form::kFloat16>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kBfloat16>(const Product&, int, int, const Launch&);

}  // namespace lightop::quant_gemm::gpu
