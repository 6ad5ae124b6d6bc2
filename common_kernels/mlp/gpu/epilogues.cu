// The products that have epilogues, compiled once for the dense blocks and the experts.
#include "mlp/gpu/epilogues.cuh"

#include "gemm/gpu/baseline.cuh"

namespace lightop::gemm::gpu {

template void Gemm::multiply(const Product&, const mlp::gpu::Activate<false>&);
template void Gemm::multiply(const Product&, const mlp::gpu::Activate<true>&);
template void Gemm::multiply(const Product&, const mlp::gpu::Differentiate<false>&);
template void Gemm::multiply(const Product&, const mlp::gpu::Differentiate<true>&);

}  // namespace lightop::gemm::gpu
