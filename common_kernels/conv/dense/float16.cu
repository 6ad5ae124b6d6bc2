// One file for each dtype, so that they compile in parallel.
#include "conv/dense/implicit_gemm.cuh"

namespace lightop::gpu {

template void enqueue_implicit_gemm<LIGHTOP_FLOAT16>(const ImplicitGemm&, TileShape, const Launch&);

}  // namespace lightop::gpu
