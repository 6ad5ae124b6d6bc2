// What the host needs for kernels that use Hopper's warpgroup instructions (wgmma) and copy engine (TMA).
#pragma once

#include "runtime/launch.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LIGHTOP_HAS_WARPGROUPS 1
#else
#define LIGHTOP_HAS_WARPGROUPS 0
#endif

namespace lightop::gpu {

// Tensor cores read rows of 128 bytes, whose 16-byte chunks are swizzled in a pattern that repeats after 8 rows.
constexpr int kTileRowBytes = 128, kSwizzleBytes = 8 * kTileRowBytes;
constexpr int kSliceBytes = 32;  // of each row, for one instruction
constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = 128;

// False too while LIGHTOP_FORCE_MMA_SYNC is set, so that the older cards' kernels can be run on Hopper.
bool has_warpgroups(const Launch& launch);

}  // namespace lightop::gpu
