// Hopper's pipeline: a ring of stages in shared memory, which one producer thread has the copy engine (TMA) fill and
// consumer warps empty. gpu/sm90/roles.cuh gives the threads their roles.
//
//   producer   acquire: waits until the stage is empty, and tells its full barrier how many bytes to expect
//              load:    starts a copy, whose bytes count towards that barrier as they land
//   consumer   wait:    until all have landed
//              release: once the warp, and its wgmma, have read the stage. It is empty when every warp has.
//
// Each thread has a Pipeline of its own, and all go through the stages in the same order, across a persistent kernel's
// tiles too. So the producer runs ahead into the next tile during an epilogue. A kernel may have several rings.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <algorithm>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gpu/sm90/ptx.cuh"
#include "runtime/error.h"

namespace lightop::gpu::sm90 {

// An mbarrier. Its phase flips when its arrivals, and any bytes that they announced, have all come.
using Barrier = cutlass::arch::ClusterTransactionBarrier;
static_assert(sizeof(Barrier) == sizeof(uint64_t), "TMA takes a barrier as a plain word");

// The whole block calls it, once its barriers are initialised. TMA and the rest of the cluster may then use them.
LIGHTOP_DEVICE void publish_barriers() {
  cutlass::arch::fence_barrier_init();
  __syncthreads();
}

// Spares each map's first load a miss. A map must be a __grid_constant__ parameter.
template <class... Maps>
LIGHTOP_DEVICE void prefetch_maps(const Maps&... maps) {
  (cute::prefetch_tma_descriptor(&maps), ...);
}

// A stage that the producer has acquired. Its loads must add up to the bytes that it announced.
class EmptyStage {
 public:
  LIGHTOP_DEVICE EmptyStage(char* memory, Barrier& full) : memory_(memory), full_(reinterpret_cast<uint64_t*>(&full)) {}

  // The box of a tiled map that begins at these coordinates, innermost first.
  template <class... Ints>
  LIGHTOP_DEVICE void load(int offset, const CUtensorMap& map, Ints... coordinates) const {
    static_assert(sizeof...(Ints) >= 1 && sizeof...(Ints) <= 5, "a tensor map has 1 to 5 axes");
    static_assert((std::is_same_v<Ints, int32_t> && ...), "TMA's coordinates have 32 bits");
    constexpr auto kCachePolicy = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    cute::SM90_TMA_LOAD::copy(&map, full_, kCachePolicy, memory_ + offset, coordinates...);
  }

  // For a producer that has joined the stage in place of acquiring it.
  LIGHTOP_DEVICE void announce(int bytes) const { Barrier::arrive_and_expect_tx(full_, bytes); }

  // Consecutive bytes. Their address and their number are multiples of 16.
  LIGHTOP_DEVICE void load_bytes(int offset, const char* source, int bytes) const {
    cute::SM90_BULK_COPY_G2S::copy(source, full_, memory_ + offset, bytes);
  }

  // A box into every block of a cluster of `blocks`, each of which must announce the bytes.
  LIGHTOP_DEVICE void multicast(int blocks, int offset, const CUtensorMap& map, int x, int y, int z) const {
    constexpr auto kCachePolicy = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, full_, (1 << blocks) - 1, kCachePolicy, memory_ + offset, x, y, z);
  }

  // For threads that fill part of the stage with cp.async. Each arrives once, when its copies so far have landed.
  LIGHTOP_DEVICE uint32_t shared_address(int offset) const { return __cvta_generic_to_shared(memory_ + offset); }
  LIGHTOP_DEVICE void arrive_after_copies() const { cutlass::arch::cpasync_barrier_arrive_noinc(full_); }

  // From an im2col map of NHWC images: one tap of consecutive windows, of which the first has this corner.
  LIGHTOP_DEVICE void load_im2col(int offset, const CUtensorMap& map, int channel, int left, int top, int sample,
                                  uint16_t tap_across, uint16_t tap_down) const {
    cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map, full_, memory_ + offset, channel, left, top, sample, tap_across,
                                        tap_down);
  }

 private:
  char* memory_;
  uint64_t* full_;
};

// A stage that a consumer has waited for, and has yet to release.
struct FullStage {
  const char* memory;
  int index;
};

// The ring's depth is chosen at launch, by how many blocks share a multiprocessor.
//
// A ring may also guard notes that the producer stores, and overwrites some stages later. racecheck cannot follow one
// lane's release for the others, so every other stage of such a ring is released by all the lanes.
template <int kMostStages, int kConsumerWarps, bool kGuardsNotes = false>
class Pipeline {
  static constexpr int kFewestStages = 2;  // a consumer may wait for one while it still holds another
  static_assert(kMostStages >= kFewestStages);
  static_assert(kConsumerWarps > 0 && kConsumerWarps % kWarpgroupWarps == 0, "wgmma takes whole warpgroups");

  LIGHTOP_DEVICE static int releasing_lanes(int stage) { return kGuardsNotes && stage % 2 == 0 ? kWarpSize : 1; }

 public:
  // In shared memory.
  struct Barriers {
    // By one thread, before publish_barriers. A lane to a barrier would be no faster, and misleads racecheck.
    // `copiers` threads join the producer, and the consumers of `blocks` blocks release each stage.
    LIGHTOP_DEVICE void init(int copiers = 0, int blocks = 1) {
#pragma unroll
      for (int i = 0; i < kMostStages; ++i)
        full[i].init(1 + copiers), empty[i].init(kConsumerWarps * releasing_lanes(i) * blocks);
    }

    Barrier full[kMostStages], empty[kMostStages];
  };

  static int stages_in(int shared_bytes, int stage_bytes) {
    const int stages = std::min(shared_bytes / stage_bytes, kMostStages);
    if (stages < kFewestStages) fail(LIGHTOP_UNSUPPORTED, "this device has too little shared memory for a pipeline");
    return stages;
  }

  // `memory` and `stage_bytes` are multiples of kSwizzleBytes.
  LIGHTOP_DEVICE Pipeline(char* memory, int stages, int stage_bytes, Barriers& barriers)
      : memory_(memory), stages_(stages), stage_bytes_(stage_bytes), barriers_(barriers) {}

  // A new barrier counts as having finished the phase before its first, so the first lap does not wait.
  LIGHTOP_DEVICE EmptyStage acquire(int bytes) {
    barriers_.empty[index_].wait(phase_ ^ 1);
    barriers_.full[index_].arrive_and_expect_tx(bytes);
    const EmptyStage stage(memory_ + index_ * stage_bytes_, barriers_.full[index_]);
    advance();
    return stage;
  }

  // Waits for the stage and announces nothing, so that any number of threads may.
  LIGHTOP_DEVICE EmptyStage join() {
    barriers_.empty[index_].wait(phase_ ^ 1);
    const EmptyStage stage(memory_ + index_ * stage_bytes_, barriers_.full[index_]);
    advance();
    return stage;
  }

  // A producer that multicasts ends with this, so that its block outlives the other blocks' releases.
  LIGHTOP_DEVICE void drain() {
    for (int i = 0; i < stages_; ++i) join();
  }

  LIGHTOP_DEVICE FullStage wait() {
    const FullStage stage{memory_ + index_ * stage_bytes_, index_};
    barriers_.full[index_].wait(phase_);
    advance();
    return stage;
  }

  // One lane may arrive for the warp, so the others' reads must be ordered before it.
  LIGHTOP_DEVICE void release(const FullStage& stage) const {
    __syncwarp();
    if (lane_id() < releasing_lanes(stage.index)) barriers_.empty[stage.index].arrive();
  }

  // Where stages are multicast, every block's producer writes to this one.
  LIGHTOP_DEVICE void release_in_cluster(const FullStage& stage, int blocks) const {
    __syncwarp();
    barriers_.empty[stage.index].arrive(lane_id(), lane_id() < blocks);
  }

 private:
  LIGHTOP_DEVICE void advance() {
    if (++index_ == stages_) index_ = 0, phase_ ^= 1;
  }

  char* memory_;
  int stages_, stage_bytes_;
  Barriers& barriers_;
  int index_ = 0, phase_ = 0;  // the phase flips with each lap
};

}  // namespace lightop::gpu::sm90
