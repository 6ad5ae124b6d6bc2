#include "gemm/sm90/kernel.cuh"
#include "mlp/gpu/epilogues.cuh"

namespace lightop::gemm::gpu {

template void Gemm::enqueue_by_warpgroups(const Product&, const mlp::gpu::Differentiate<false>&);
template void Gemm::enqueue_by_warpgroups(const Product&, const mlp::gpu::Differentiate<true>&);

}  // namespace lightop::gemm::gpu
