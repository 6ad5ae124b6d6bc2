// Of the kernels built on CUTLASS only attention's are emulated, so dense convolutions take the baseline, and quantised
// GEMMs mma.sync.
#include "conv/tactic.h"
#include "gpu/launch.cuh"
#include "quant_gemm/sm80/tactics.h"

bool lightop::gpu::has_warpgroups(const Launch&) { return false; }

namespace lightop::gpu {

// The name by which attention's kernels ask that.
bool has_emulated_warpgroups(const Launch& launch) { return device_of(launch).resident_clusters[2] > 0; }

}  // namespace lightop::gpu

namespace lightop::conv::gpu {

void add_dense_tactics(const ConvArgs&, const ConvShape&, const Launch&, std::vector<Tactic>&) {}

}  // namespace lightop::conv::gpu

namespace lightop::quant_gemm::gpu {

template <Form kForm>
void enqueue_warpgroup_tiles(const Product&, int, int, const Launch&) {
  emulator::crash("a kernel with wgmma was chosen");
}
template void enqueue_warpgroup_tiles<Form::kW8A8>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4A8>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4A8Grouped>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4Float16>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4Bfloat16>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kFp8>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kFloat16>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kBfloat16>(const Product&, int, int, const Launch&);

}  // namespace lightop::quant_gemm::gpu
