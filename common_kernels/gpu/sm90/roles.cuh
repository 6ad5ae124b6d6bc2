// Warp specialisation: a block is its consumer warpgroups, and after them the producer of gpu/sm90/pipeline.cuh.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "gpu/ptx.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gpu::sm90 {

static_assert(kWarpgroupThreads == kWarpgroupWarps * kWarpSize);

// The producer needs one warp. To hand its registers over to the consumers (setmaxnreg), it must be a whole warpgroup.
// The kernel must have __launch_bounds__(kThreads, kBlocks), or ptxas ignores the hand-over.
template <int kConsumerWarpgroups, int kBlocksPerMultiprocessor, bool kHandsOverRegisters = false,
          int kProducerRegisters = 24>
class Roles {
 public:
  static constexpr int kConsumerWarps = kConsumerWarpgroups * kWarpgroupWarps;
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kThreads = kConsumerThreads + (kHandsOverRegisters ? kWarpgroupThreads : kWarpSize);
  static constexpr int kBlocks = kBlocksPerMultiprocessor;

 private:
  static constexpr int kRegisterFile = 64 << 10, kRegisterStep = 8;
  static constexpr int kLaunchRegisters = kRegisterFile / (kBlocks * kThreads) / kRegisterStep * kRegisterStep;

 public:
  // The most that a consumer thread can have.
  static constexpr int kConsumerRegisters =
      kHandsOverRegisters ? (kLaunchRegisters * kThreads - kProducerRegisters * kWarpgroupThreads) / kConsumerThreads /
                                kRegisterStep * kRegisterStep
                          : kLaunchRegisters;

  static_assert(kConsumerWarpgroups >= 1 && kThreads <= 1024, "a block has at most 1,024 threads");
  static_assert(kBlocks >= 1 && kBlocks * kThreads <= 2048, "a multiprocessor has at most 2,048 threads");
  static_assert(!kHandsOverRegisters || kConsumerRegisters <= 256, "a thread cannot address that many registers");

  // A thread of the producer's warp, for its work before the roles part.
  LIGHTOP_DEVICE static bool is_first_producer_thread() { return threadIdx.x == kConsumerThreads; }

  // One thread runs produce(), and each consumer consume(warp). Nothing may follow it: ptxas gives each role its own
  // number of registers only if the two never meet again.
  template <class Produce, class Consume>
  LIGHTOP_DEVICE static void run(Produce produce, Consume consume) {
    run_teams<1>([&](int) { produce(); }, consume);
  }

  // The same with several producers, in a warp each, which run produce(team).
  template <int kTeams, class Produce, class Consume>
  LIGHTOP_DEVICE static void run_teams(Produce produce, Consume consume) {
    static_assert(kConsumerThreads + kTeams * kWarpSize <= kThreads);
    // The shuffle tells the compiler that it is uniform.
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
    if (warp >= kConsumerWarps) {
      if constexpr (kHandsOverRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      const int team = kTeams > 1 ? warp - kConsumerWarps : 0;
      if (warp < kConsumerWarps + kTeams && cute::elect_one_sync()) produce(team);
    } else {
      if constexpr (kHandsOverRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(warp);
    }
  }
};

// Consumer warpgroups with a multiprocessor to themselves fall into step, and would all leave the tensor cores idle at
// once. So they hand a turn round: one issues its wgmma while the others work on their accumulators. All must take the
// same number of turns. It uses a named barrier for each, from kFirstBarrier on.
template <int kFirstBarrier, int kWarpgroups = 2>
class PingPong {
  static_assert(kFirstBarrier >= 1 && kFirstBarrier + kWarpgroups <= 16,
                "a block has 16 barriers, and __syncthreads takes the first");
  static constexpr int kThreads = 2 * kWarpgroupThreads;  // those that wait, and those that pass

 public:
  LIGHTOP_DEVICE explicit PingPong(int warp) : warpgroup_(warp / kWarpgroupWarps) {}

  // Once, before the first turn, which is the first warpgroup's.
  LIGHTOP_DEVICE void begin() const {
    if (warpgroup_ == kWarpgroups - 1) pass_turn();
  }
  LIGHTOP_DEVICE void await_turn() const {
    if constexpr (kWarpgroups > 1) ptx::sync_at_barrier(kFirstBarrier + warpgroup_, kThreads);
  }
  LIGHTOP_DEVICE void pass_turn() const {
    const int next = kWarpgroups == 2 ? 1 - warpgroup_ : warpgroup_ + 1 < kWarpgroups ? warpgroup_ + 1 : 0;
    if constexpr (kWarpgroups > 1) ptx::arrive_at_barrier<kThreads>(kFirstBarrier + next);
  }
  // Once, so that no arrival is left pending.
  LIGHTOP_DEVICE void end() const {
    if (warpgroup_ == 0) await_turn();
  }

 private:
  int warpgroup_;
};

}  // namespace lightop::gpu::sm90
