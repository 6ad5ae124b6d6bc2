// What the roles of a block agree on. A stage has two panels of A and then up to four of B.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "gemm/sm90/plan.h"
#include "gpu/sm90/pipeline.cuh"

namespace lightop::gemm::gpu {

constexpr int kStages = 3, kConsumerWarps = 2 * kWarpgroupWarps, kGatherWarps = 2;
constexpr int kStageA = 0, kStageB = 2 * kPanelBytes, kStageBytes = kStageB + kMostPanels * kPanelBytes;
using Pipeline = sm90::Pipeline<kStages, kConsumerWarps>;

constexpr int kTileSums = kTileColumns / 2;  // in each consumer thread
using Sums = float[kTileSums];

// Every lane arrives for its own accesses, since racecheck cannot follow one that does so for the others. Unless they
// meet again afterwards, ptxas takes the rest of a loop to be divergent, and keeps wgmma's descriptors out of the
// uniform registers.
LIGHTOP_DEVICE void arrive_with_warp(sm90::Barrier& barrier) {
  barrier.arrive();
  __syncwarp();
}

}  // namespace lightop::gemm::gpu
