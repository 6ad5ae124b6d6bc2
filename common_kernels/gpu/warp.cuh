// The warp's width and its primitives. No other file assumes a width.
#pragma once

#include "runtime/gpu_features.h"
#include "runtime/moments.h"

#ifdef LIGHTOP_WITH_HIP
#include "gpu/hip/language.cuh"
#else
#define LIGHTOP_DEVICE __device__ __forceinline__
#endif

namespace lightop::gpu {

constexpr int kWarpSize = kIsHip ? 64 : 32;
constexpr auto kWholeWarp = ~std::conditional_t<kIsHip, uint64_t, unsigned>{0};

// For blocks whose x extent is whole warps.
LIGHTOP_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

LIGHTOP_DEVICE unsigned thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// The functions below work within aligned groups of `lanes` lanes, a power of two. The whole warp must
// call them, and every lane of a group gets the same bits.

LIGHTOP_DEVICE float first_of_lanes(float value, int lanes = kWarpSize) {
  return __shfl_sync(kWholeWarp, value, 0, lanes);
}

LIGHTOP_DEVICE uint32_t own_lane_value(uint32_t value) { return __shfl_sync(kWholeWarp, value, thread_in_block()); }

// The first of a group gets the last one's value.
LIGHTOP_DEVICE float from_previous_lane(int lanes, float value) {
  return __shfl_sync(kWholeWarp, value, lane_id() + lanes - 1, lanes);
}

LIGHTOP_DEVICE bool in_any_lane(bool condition) { return __any_sync(kWholeWarp, condition); }

// Sums several values at once, so that their shuffles overlap.
template <class... Floats>
LIGHTOP_DEVICE void sum_over_lanes(int lanes, Floats&... values) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    ((values += __shfl_xor_sync(kWholeWarp, values, distance)), ...);
  }
}

LIGHTOP_DEVICE float max_over_lanes(int lanes, float value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

}  // namespace lightop::gpu
