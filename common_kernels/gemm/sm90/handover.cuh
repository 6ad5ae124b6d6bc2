// How a helper's sums reach the owner of their tile (see Tail). Each warp's go to its like, as they lie in its
// registers.
//
// The helper stores them in global memory, and raises a flag for each warp. The owner's loader then brings them in
// through the ring, a panel's worth to a stage, since its consumers have no registers to spare for loads in flight.
#pragma once

#include <cuda/atomic>

#include "gemm/sm90/ring.cuh"

namespace lightop::gemm::gpu {

class Handover {
 public:
  LIGHTOP_DEVICE Handover(const LaunchExtras& extras, int cluster_size, int piece)
      : index_(piece * cluster_size + blockIdx.x % cluster_size), extras_(extras), cluster_size_(cluster_size) {}

  LIGHTOP_DEVICE void give(int warp, int panels, const Sums& sums) const {
    float4* const target = reinterpret_cast<float4*>(panel_sums(0) + warp * kWarpBytes) + lane_id();
    unrolled<kTileSums / 4>([&](int i) {
      const float4 quad{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
      if (i / kQuads < panels) __stcg(target + i / kQuads * (kPanelSumsBytes / 16) + i % kQuads * kWarpSize, quad);
    });
    __syncwarp();
    if (lane_id() == 0) flag(warp).store(1, cuda::memory_order_release);
    __syncwarp();
  }

  // By the loader's warp. It leaves the flags clear for the next launch.
  LIGHTOP_DEVICE void load(int panels, Pipeline& pipeline) const {
    while (in_any_lane(flag(lane_id() % kConsumerWarps).load(cuda::memory_order_acquire) == 0)) continue;
    if (lane_id() < kConsumerWarps) flag(lane_id()).store(0, cuda::memory_order_relaxed);
    __syncwarp();
    asm volatile("fence.proxy.async.global;" ::: "memory");
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      const auto stage = pipeline.join();
      if (cute::elect_one_sync())
        stage.announce(kPanelSumsBytes), stage.load_bytes(0, panel_sums(panel), kPanelSumsBytes);
      __syncwarp();
    }
  }

  LIGHTOP_DEVICE void take(int warp, int panels, Pipeline& pipeline, Sums& sums) const {
    unrolled<kMostPanels>([&](int panel) {
      if (panel >= panels) return;
      const sm90::FullStage stage = pipeline.wait();
      unrolled<kQuads>([&](int i) {
        const float4 quad =
            reinterpret_cast<const float4*>(stage.memory + warp * kWarpBytes)[i * kWarpSize + lane_id()];
        float* const own = sums + 4 * (panel * kQuads + i);
        own[0] += quad.x, own[1] += quad.y, own[2] += quad.z, own[3] += quad.w;
      });
      pipeline.release_in_cluster(stage, cluster_size_);
    });
  }

 private:
  static constexpr int kQuads = kTileSums / kMostPanels / 4;  // in each thread, for each panel
  static constexpr int kWarpBytes = kQuads * kWarpSize * 16, kPanelSumsBytes = kConsumerWarps * kWarpBytes;
  static_assert(kMostPanels * kPanelSumsBytes == kHandedSums * sizeof(float) && kConsumerWarps == kHandingWarps);

  LIGHTOP_DEVICE char* panel_sums(int panel) const {
    return reinterpret_cast<char*>(extras_.handed_sums + index_ * kHandedSums) + panel * kPanelSumsBytes;
  }
  LIGHTOP_DEVICE cuda::atomic_ref<int, cuda::thread_scope_device> flag(int warp) const {
    return cuda::atomic_ref<int, cuda::thread_scope_device>(extras_.flags[index_ * kConsumerWarps + warp]);
  }

  int index_;
  const LaunchExtras& extras_;
  int cluster_size_;
};

}  // namespace lightop::gemm::gpu
