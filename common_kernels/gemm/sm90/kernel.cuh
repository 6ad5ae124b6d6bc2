// The float16 and bfloat16 GEMM on Hopper, dense or grouped, with an epilogue.
//
// The grid is persistent, with tiles of 128 by 256, and a block is four warpgroups:
//
//   two consumers   multiply, round their sums into shared memory, and go straight on to the next tile
//   the epilogue    finishes the last tile meanwhile, a strip for each warp
//   the producer    has a warp that schedules, one that starts TMA loads, and two that gather
//
// So an epilogue costs the tensor cores nothing while it is shorter than the mainloop. It sees whole rows in chunks, as
// an elementwise kernel does, and is a short loop instead of code for each of a thread's 128 sums. Two blocks above
// each other form a cluster and share B by multicast, which spares a third of the traffic from L2.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/sm90/consumer.cuh"
#include "gemm/sm90/loads.cuh"
#include "gemm/sm90/side_sums.cuh"
#include "gpu/sm90/ptx.cuh"

namespace lightop::gemm::gpu {

constexpr int kEpilogueWarps = kTileRows / kStripRows, kBlockThreads = 4 * kWarpgroupThreads;
constexpr int kConsumerRegisters = 160, kEpilogueRegisters = 136, kProducerRegisters = 56;
static_assert(kEpilogueWarps == kWarpgroupWarps);
static_assert((2 * kConsumerRegisters + kEpilogueRegisters + kProducerRegisters) * kWarpgroupThreads == 64 << 10);

struct BlockMemory {
  char ring[kStages * kStageBytes];
  Staging stagings[kEpilogueWarps];
  WorkQueue::Shared queue;
  Pipeline::Barriers barriers;
};
static_assert(sizeof(BlockMemory) <= 227 << 10, "a block has no more shared memory on Hopper");

template <Dtype kDtype, class Epilogue>
LIGHTOP_DEVICE void finish_strips(const Plan& plan, const Epilogue& epilogue, int warp, WorkQueue queue,
                                  Staging& staging) {
  for (int phase = 0;;) {
    const Work work = queue.pop();
    if (work.steps == Work::kEnd) return;
    if (work.pieces == Work::kGives) continue;
    if (plan.biases[0]) staging.stage_biases(plan, work);
    staging.empty.arrive();  // each lane for its own biases, which racecheck can follow
    const int rows = min(work.rows - warp * kStripRows, kStripRows);
    const StripPlace place{{work.group, work.first_row + warp * kStripRows, work.first_column, rows}, lane_id()};
    const StagedStrip<kDtype> strip(place, plan, staging, phase);
    rows > 0 ? epilogue(strip) : strip.await();
    __syncwarp();
    phase ^= 1;
  }
}

template <Dtype kDtype, class Epilogue, int kMost>
__global__ void __launch_bounds__(kBlockThreads, 1)
    multiply_tiles(const __grid_constant__ Plans<kMost> plans, const __grid_constant__ Epilogue epilogue) {
#if LIGHTOP_HAS_WARPGROUPS
  auto& shared = *reinterpret_cast<BlockMemory*>(sm90::aligned_shared_memory());
  const int cluster_size = plans.cluster_size;
  int index = 0;
  unrolled<kMost - 1>(
      [&](int i) { index += i + 1 < plans.count && blockIdx.x >= plans.items[i + 1].first_cluster * cluster_size; });
  const Plan& plan = plans.items[index];
  const TermMaps* const maps = plans.terms + plan.first_term;
  const LaunchExtras& extras = plans.extras;

  const int gather_warps = plan.groups.gathers ? kGatherWarps : 0;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);  // the shuffle shows it to be uniform
  if (threadIdx.x == 0) {
    shared.barriers.init(gather_warps * kWarpSize, cluster_size);
    shared.queue.init(kConsumerWarps + kEpilogueWarps + 1 + gather_warps);
    for (Staging& staging : shared.stagings) staging.init();
  } else if (threadIdx.x == kWarpSize) {
    sm90::prefetch_maps(maps->b);
    if (!plan.groups.gathers) sm90::prefetch_maps(maps->a);
  }
  sm90::publish_barriers();
  if (cluster_size > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();

  Pipeline pipeline(shared.ring, kStages, kStageBytes, shared.barriers);
  const WorkQueue queue(shared.queue);
  const int own = warp % kWarpgroupWarps;
  if (warp < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    constexpr bool kIsPlain = std::is_same_v<Epilogue, Store>;
    Consumer<kDtype, kIsPlain>(plan, extras, cluster_size, pipeline, warp).run(queue, shared.stagings[warp / 2]);
  } else if (warp < kConsumerWarps + kEpilogueWarps) {
    cutlass::arch::warpgroup_reg_alloc<kEpilogueRegisters>();
    // These warps have nothing else to do until the first tile is done.
    for (int i = blockIdx.x * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads; i < extras.flags_to_clear;
         i += gridDim.x * kWarpgroupThreads)
      extras.flags[i] = 0;
    __syncwarp();
    take_side_sums<kDtype>(extras, own * gridDim.x + blockIdx.x, gridDim.x * kEpilogueWarps);
    finish_strips<kDtype>(plan, epilogue, own, queue, shared.stagings[own]);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (own == 0) {
      load_tiles(plan, maps, extras, cluster_size, queue, pipeline);
    } else if (own == 1) {
      Scheduler(plan, cluster_size, shared.queue).run(extras.tickets);
    } else if (plan.groups.gathers) {
      gather_tiles(plan, own - 2, queue, pipeline);
    }
  }
#endif
}

template <class Epilogue, int kMost>
void enqueue_plans(const Plans<kMost>& plans, Dtype dtype, const Epilogue& epilogue, const Launch& launch) {
  const Grid grid{dim3(plans.blocks()), dim3(kBlockThreads), sizeof(BlockMemory), plans.cluster_size};
  with_constant<LIGHTOP_FLOAT16, LIGHTOP_BFLOAT16>(dtype, [&](auto each) {
    enqueue<multiply_tiles<decltype(each)::value, Epilogue, kMost>>(grid, launch, plans, epilogue);
  });
}

// A file in an sm90 folder instantiates it for each epilogue.
template <class Epilogue>
void Gemm::enqueue_by_warpgroups(const Product& product, const Epilogue& epilogue) {
  const Schedule schedule(&product, 1, false, device_of(launch_));
  const LaunchExtras extras = next_extras(schedule.has_tail(), product.groups.axis && schedule.cluster_size == 1);
  enqueue_plans(plans_of<1>(&product, 1, schedule, extras), dtype_, epilogue, launch_);
}

}  // namespace lightop::gemm::gpu
