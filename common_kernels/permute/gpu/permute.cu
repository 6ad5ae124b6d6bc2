// One kernel for every permutation. tile_plan.h describes it.
#include <tuple>

#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"
#include "permute/gpu/tile_plan.h"

namespace lightop::permute::gpu {

using namespace lightop::gpu;

namespace {

constexpr int kBlocksPerMultiprocessor = 2;

template <int kBytes>
using Bits = std::tuple_element_t<__builtin_ctz(kBytes), std::tuple<uint8_t, uint16_t, uint32_t, uint2, uint4>>;

// Where a thread's packs lie, within a tile of the tensor and in shared memory.
template <class Offset, int kPacks>
struct OwnPacks {
  LIGHTOP_DEVICE OwnPacks(const TileWalk& walk, uint32_t shared_base)
      : count(ceil_div(walk.packs - static_cast<int>(threadIdx.x), kTileThreads)) {
    uint32_t rest[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      rest[i] = min(static_cast<int>(threadIdx.x) + i * kTileThreads, walk.packs - 1);
      offsets[i] = 0;
      shared[i] = shared_base;
    }
#pragma unroll 1
    for (int index = 0; index < walk.rank; ++index) {
      const TileWalk::Axis axis = walk.axes[index];
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const uint32_t outer = wide_product(rest[i], axis.inverse) >> 32;
        const int coordinate = rest[i] - outer * axis.count;
        offsets[i] += coordinate * static_cast<Offset>(axis.step);
        shared[i] += coordinate * axis.shared_step;
        rest[i] = outer;
      }
    }
  }

  int count;
  Offset offsets[kPacks];
  uint32_t shared[kPacks];
};

// In bytes. Were these pointers, nvcc 13.0 would never finish optimising the kernel.
struct Origin {
  int64_t source, target;
};

LIGHTOP_DEVICE Origin origin_of(int64_t tile, const TilePlan& plan) {
  Origin origin{};
#pragma unroll 1
  for (int index = 0; index < plan.rank; ++index) {
    const TilePlan::Axis& axis = plan.axes[index];
    const Divisor::Result place = axis.tiles.divide(tile);
    const int64_t first = min(place.remainder * axis.tile_extent, axis.last_first);
    origin.source += first * axis.source_step;
    origin.target += first * axis.target_step;
    tile = place.quotient;
  }
  return origin;
}

template <int kBytes, int kPack>
LIGHTOP_DEVICE Bits<kBytes * kPack> gather_pack(uint32_t address, int element_step) {
  if constexpr (kPack == 1) {
    return *shared_at<Bits<kBytes>>(address);
  } else {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      word += uint32_t{*shared_at<Bits<kBytes>>(address + i * element_step)} << 8 * kBytes * i;
    }
    return word;
  }
}

template <int kBytes, int kPack>
LIGHTOP_DEVICE void scatter_pack(uint32_t address, int element_step, Bits<kBytes * kPack> word) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) *shared_at<Bits<kBytes>>(address + i * element_step) = word >> 8 * kBytes * i;
}

template <int kBytes, int kReadPack, int kWritePack, bool kInTargetOrder, class Offset>
__global__ void __launch_bounds__(kTileThreads, sizeof(Offset) == 4 ? kBlocksPerMultiprocessor : 1)
    move_tiles(const __grid_constant__ TilePlan plan) {
  using Read = Bits<kBytes * kReadPack>;
  using Written = Bits<kBytes * kWritePack>;
  constexpr int kElements = tile_capacity(kBytes, std::min(kReadPack, kWritePack)) / kTileThreads;
  constexpr int kReads = kElements / kReadPack, kWrites = kElements / kWritePack;
  const uint32_t shared_base = pinned_address(ptx::dynamic_shared_memory());
  const OwnPacks<Offset, kReads> reads(plan.read, shared_base);

  // The next tile is on its way into registers while this one is written.
  Read arriving[kReads];
  auto fetch = [&](int64_t tile) {
    const Origin origin = origin_of(tile, plan);
    const char* source = plan.source + origin.source;
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      if (i < reads.count) arriving[i] = *reinterpret_cast<const Read*>(source + reads.offsets[i]);
    }
    return origin.target;
  };
  int64_t next_target = fetch(blockIdx.x);
  const OwnPacks<Offset, kWrites> writes(plan.write, shared_base);

  for_each_block_task(plan.tiles, [&](int64_t tile) {
    char* const target = plan.target + next_target;
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      if constexpr (kInTargetOrder) {
        if (i < reads.count) scatter_pack<kBytes, kReadPack>(reads.shared[i], plan.read.element_step, arriving[i]);
      } else {
        if (i < reads.count) *shared_at<Read>(reads.shared[i]) = arriving[i];
      }
    }
    __syncthreads();
    if (tile + gridDim.x < plan.tiles) next_target = fetch(tile + gridDim.x);
#pragma unroll
    for (int i = 0; i < kWrites; ++i) {
      const Written pack = kInTargetOrder ? *shared_at<Written>(writes.shared[i])
                                          : gather_pack<kBytes, kWritePack>(writes.shared[i], plan.write.element_step);
      if (i < writes.count) *reinterpret_cast<Written*>(target + writes.offsets[i]) = pack;
    }
    __syncthreads();
  });
}

template <int kBytes, int kReadPack, int kWritePack, bool kInTargetOrder = false>
void enqueue_tiles(const TilePlan& plan, const Launch& launch) {
  const int64_t blocks = std::min<int64_t>(plan.tiles, kBlocksPerMultiprocessor * device_of(launch).multiprocessors);
  const Grid grid{dim3(blocks), dim3(kTileThreads), plan.shared_bytes};
  if (plan.has_far_offsets) {
    enqueue<move_tiles<kBytes, kReadPack, kWritePack, kInTargetOrder, int64_t>>(grid, launch, plan);
  } else {
    enqueue<move_tiles<kBytes, kReadPack, kWritePack, kInTargetOrder, uint32_t>>(grid, launch, plan);
  }
}

template <int kBytes>
void enqueue_packs(const TilePlan& plan, const Launch& launch) {
  constexpr int kPack = std::max(kWordBytes / kBytes, 1);
  if (plan.is_in_target_order) {
    enqueue_tiles<kBytes, kPack, kPack, (kPack > 1)>(plan, launch);
  } else if (plan.read.pack > 1) {
    (plan.write.pack > 1 ? enqueue_tiles<kBytes, kPack, kPack> : enqueue_tiles<kBytes, kPack, 1>)(plan, launch);
  } else {
    (plan.write.pack > 1 ? enqueue_tiles<kBytes, 1, kPack> : enqueue_tiles<kBytes, 1, 1>)(plan, launch);
  }
}

void run(const StridedCopy& copy, const Launch& launch) {
  const TilePlan plan(copy);
  with_constant<1, 2, 4, 8, 16>(copy.element_bytes, [&](auto bytes) { enqueue_packs<bytes()>(plan, launch); });
}

}  // namespace

void permute(const PermuteArgs& args, Launch& launch) {
  if (!launch.sizing() && args.y.elements() > 0) run(StridedCopy(args), launch);
}

void permute_backward(const PermuteBackwardArgs& args, Launch& launch) {
  if (!launch.sizing() && args.grad_x && args.grad_x.elements() > 0) run(StridedCopy(args), launch);
}

}  // namespace lightop::permute::gpu
