// One file for each dtype, so that they compile in parallel.
#include "conv/sm90/warpgroup_tiles.cuh"

namespace lightop::conv::gpu {

template void enqueue_warpgroup_tiles<LIGHTOP_FLOAT16>(const ImplicitGemm&, TileShape, const Launch&);

}  // namespace lightop::conv::gpu
