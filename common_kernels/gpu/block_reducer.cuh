// Reductions over a one-dimensional block of whole warps. The order is fixed, and every thread gets the same bits.
#pragma once

#include "gpu/chunk.cuh"

namespace lightop::gpu {

constexpr int kMaxReducedThreads = 256;

// `over_warp` reduces a Chunk over a warp, in place, and `combine` joins two floats.
template <int kMostThreads = kMaxReducedThreads, int kCount, class OverWarp, class Combine>
LIGHTOP_DEVICE void reduce_over_block(Chunk<kCount>& values, OverWarp over_warp, Combine combine) {
  __shared__ Chunk<kCount> warp_results[kMostThreads / kWarpSize];
  over_warp(values);
  if (blockDim.x == kWarpSize) return;
  __syncthreads();  // for the readers of an earlier call
  if (lane_id() == 0) warp_results[threadIdx.x / kWarpSize] = values;
  __syncthreads();
  values = warp_results[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    unrolled<kCount>([&](int i) { values[i] = combine(values[i], warp_results[warp][i]); });
  }
}

template <class... Floats>
LIGHTOP_DEVICE void sum_over_block(Floats&... values) {
  constexpr int kCount = sizeof...(values);
  Chunk<kCount> all{values...};
  auto over_warp = [](Chunk<kCount>& own) { unrolled<kCount>([&](int i) { sum_over_lanes(kWarpSize, own[i]); }); };
  reduce_over_block(all, over_warp, [](float a, float b) { return a + b; });
  int i = 0;
  ((values = all[i++]), ...);
}

template <int kMostThreads = kMaxReducedThreads>
LIGHTOP_DEVICE float max_over_block(float value) {
  Chunk<1> all{value};
  auto over_warp = [](Chunk<1>& own) { own[0] = max_over_lanes(kWarpSize, own[0]); };
  reduce_over_block<kMostThreads>(all, over_warp, [](float a, float b) { return fmaxf(a, b); });
  return all[0];
}

}  // namespace lightop::gpu
