// One file for each dtype, so that they compile in parallel.
#include "conv/sm80/warp_tiles.cuh"

namespace lightop::conv::gpu {

template void enqueue_warp_tiles<LIGHTOP_BFLOAT16>(const ImplicitGemm&, TileShape, const Launch&);

}  // namespace lightop::conv::gpu
