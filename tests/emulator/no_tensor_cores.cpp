// CUTLASS's kernels are not emulated, so dense convolutions take the baseline, and quantised GEMMs mma.sync.
#include "conv/tactic.h"
#include "quant_gemm/tactics.h"

namespace lightop::gpu {

bool has_warpgroups(const Launch&) { return false; }

void add_dense_tactics(const ConvArgs&, const ConvShape&, const Launch&, std::vector<Tactic>&) {}

template <Form kForm>
void enqueue_warpgroup_tiles(const Product&, int, int, const Launch&) {
  emulator::crash("a kernel with wgmma was chosen");
}
template void enqueue_warpgroup_tiles<Form::kW8A8>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4A8>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4A8Grouped>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4Float16>(const Product&, int, int, const Launch&);
template void enqueue_warpgroup_tiles<Form::kW4Bfloat16>(const Product&, int, int, const Launch&);

}  // namespace lightop::gpu
