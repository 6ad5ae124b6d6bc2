// The mainloop of a GEMM whose operands both come through the pipeline as they are.
#pragma once

#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace lightop::gpu::sm90 {

// Adds the products of the next `steps` stages, at least one, to the warpgroup's accumulators. A stage has a tile of A
// at kA, of which each warpgroup takes its own 64 rows, and one of B at kB. One stage is in flight while the next is
// issued, so the tensor cores never drain.
template <class Mma, int kA, int kB, class Pipeline>
LIGHTOP_DEVICE void multiply_stages(Pipeline& pipeline, int steps, int warp, typename Mma::Accumulator* d) {
  static_assert(kA % kSwizzleBytes == 0 && kB % kSwizzleBytes == 0, "a tile begins where the swizzle's pattern does");
  FullStage in_flight{};
  Mma::pin(d);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const FullStage stage = pipeline.wait();
    const Descriptor tiles(stage.memory);
    const Descriptor a = tiles + (kA + warp / kWarpgroupWarps * Mma::kM * kTileRowBytes), b = tiles + kB;
    begin_batch();
    unrolled<kTileRowBytes / kSliceBytes>([&](int i) { Mma::issue(a + i * kSliceBytes, b + i * kSliceBytes, d); });
    commit_batch();
    await_batches<1>();
    if (step > 0) pipeline.release(in_flight);
    in_flight = stage;
  }
  await_batches<0>();
  Mma::pin(d);
  pipeline.release(in_flight);
}

}  // namespace lightop::gpu::sm90
