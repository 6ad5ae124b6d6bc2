#include "quant_gemm/sm90/warpgroup_tiles.cuh"

namespace lightop::quant_gemm::gpu {

template void enqueue_warpgroup_tiles<Form::kFp8>(const Product&, int, int, const Launch&);

}  // namespace lightop::quant_gemm::gpu
