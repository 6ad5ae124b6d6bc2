// One file for each dtype, so that they compile in parallel.
#include "conv/dense/ampere.cuh"
#include "conv/dense/hopper.cuh"

namespace lightop::gpu {

template void enqueue_ampere_tiles<LIGHTOP_FLOAT16>(const ImplicitGemm&, TileShape, const Launch&);
template void enqueue_hopper_tiles<LIGHTOP_FLOAT16>(const ImplicitGemm&, TileShape, const Launch&);

}  // namespace lightop::gpu
