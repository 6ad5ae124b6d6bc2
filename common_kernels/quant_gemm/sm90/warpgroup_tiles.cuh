// The product with wgmma and TMA. quant_gemm/sm80/product.cuh has its shape.
//
// The grid is persistent. One thread of a block has the copy engine fill each stage, and runs ahead into the next
// tiles, and two warpgroups multiply 64 channels each. Where tiles are too few to draw memory's bandwidth, a cluster
// splits each one's steps. Its blocks post their sums to one another, and each finishes some of the slabs, adding in a
// fixed order.
//
// Sharing rows over a cluster by multicast gained about 1% here, and is not used.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "gpu/sm90/tensor_map.h"
#include "quant_gemm/sm80/finisher.cuh"
#include "quant_gemm/sm80/tactics.h"
#include "quant_gemm/sm90/multiplier.cuh"

namespace lightop::quant_gemm::gpu {

template <Form kForm, int kRows>
struct WarpgroupTile {
  static constexpr int kSums = kRows / 2, kBlocks = warpgroup_blocks(kForm, kRows);
  // The largest tiles take the registers of a whole warpgroup of loaders.
  static constexpr bool kBorrowsRegisters = kSums * (scales_groups(kForm) ? 2 : 1) >= 128;
  static constexpr int kThreads = kMultiplyingThreads + (kBorrowsRegisters ? kGroupThreads : kWarpSize);
  // An expert's last band often has only a few rows, and then takes narrower copies and instructions.
  static constexpr int kNarrowRows = std::max(kRows / 4, kFewestBandRows);

  // A warp's sums, on their way to the block that finishes its slab.
  struct Parcel {
    float4 sums[kSums / 4][kWarpSize];
  };
  // It follows the ring. In a split tile, parcels follow it in turn.
  struct Shared {
    typename Finisher<kRows>::Memory finishers[kTileSlabs / kGroupWarps];
    StageBarriers stages;
    Barrier delivered[kTileSlabs];
  };

  LIGHTOP_DEVICE static bool is_narrow(const Tile& tile) { return kNarrowRows < kRows && tile.rows <= kNarrowRows; }

  // The next tile's panel is fetched while this one is worked on. Each round begins one cluster further on, so that
  // none gets all the narrow bands.
  template <class Body>
  LIGHTOP_DEVICE static void for_each_tile(const Product& p, Body body) {
    const int clusters = cute::cluster_grid_dims().x;
    int index = cute::cluster_id_in_grid().x, place = index;
#pragma unroll 1
    for (Panel panel = p.panel_of(index, kRows); panel.rows > 0;) {
      const Tile tile = p.tile_of(panel, index, kRows);
      index += ++place < clusters ? clusters + 1 : 1;
      if (place == clusters) place = 0;
      panel = p.panel_of(index, kRows);
      body(tile);
    }
  }

#if LIGHTOP_HAS_WARPGROUPS
  // Returns the slabs whose totals this block then has whole, a bit for each.
  LIGHTOP_DEVICE static uint32_t add_up_splits(int splits, int rank, int warp, Shared& shared, Total<kForm>* totals) {
    const int owner = warp & (splits - 1);
    Parcel* const parcels = reinterpret_cast<Parcel*>(&shared + 1) + (warp - owner) / splits * (splits - 1);
    cute::cluster_wait();
    if (owner != rank) {
      unrolled<kSums / 4>([&](int i) {
        auto bits = [&](int j) { return reinterpret_cast<const float&>(totals[4 * i + j]); };
        ptx::post_to_block(owner, __cvta_generic_to_shared(&parcels[(rank ^ owner) - 1].sums[i][lane_id()]),
                           __cvta_generic_to_shared(&shared.delivered[warp]), {bits(0), bits(1), bits(2), bits(3)});
      });
    } else {
      if (lane_id() == 0) shared.delivered[warp].arrive_and_expect_tx((splits - 1) * sizeof(Parcel));
      shared.delivered[warp].wait(0);
#pragma unroll 1
      for (int other = 0; other < splits - 1; ++other) {
        unrolled<kSums / 4>([&](int i) {
          const float4 part = parcels[other].sums[i][lane_id()];
          unrolled<4>([&](int j) { totals[4 * i + j] += reinterpret_cast<const Total<kForm>*>(&part)[j]; });
        });
      }
    }
    return ((1 << kTileSlabs) - 1) / ((1 << splits) - 1) << rank;
  }
#endif
};

template <Form kForm, int kRows, bool kOverlaps>
__global__ void __launch_bounds__((WarpgroupTile<kForm, kRows>::kThreads), (WarpgroupTile<kForm, kRows>::kBlocks))
    multiply_by_warpgroups(const __grid_constant__ Product p, const __grid_constant__ OperandMaps maps, int stages,
                           int splits) {
#if LIGHTOP_HAS_WARPGROUPS
  using T = WarpgroupTile<kForm, kRows>;
  const StageRing ring(stages, Stage<kForm, kRows>::bytes(p));
  auto& shared = *reinterpret_cast<typename T::Shared*>(ring.end());
  shared.stages.init();
  if (threadIdx.x < kTileSlabs) shared.delivered[threadIdx.x].init(1);
  if (threadIdx.x == kMultiplyingThreads) {
    cute::prefetch_tma_descriptor(&maps.weights), cute::prefetch_tma_descriptor(&maps.wide.map);
    if (kForm != Form::kW8A8) cute::prefetch_tma_descriptor(&maps.records);
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  const bool is_split = kRows <= kMostSplitRows && splits > 1;
  if (is_split) cute::cluster_arrive_relaxed();

  Pipeline<kForm, kRows> pipeline(p, ring, shared.stages);
  const int rank = cute::block_rank_in_cluster();
  const int first_step = p.steps * rank >> __ffs(splits) - 1, end_step = p.steps * (rank + 1) >> __ffs(splits) - 1;
  // The shuffle tells the compiler that it is uniform.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp >= kTileSlabs) {
    if constexpr (T::kBorrowsRegisters) cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp != kTileSlabs || !cute::elect_one_sync()) return;
    T::for_each_tile(p, [&](const Tile& tile) {
      const RowBox& box = T::is_narrow(tile) ? maps.narrow : maps.wide;
#pragma unroll 1
      for (int step = first_step; step < end_step; ++step) pipeline.fill(maps, box, tile, step);
    });
  } else {
    if constexpr (T::kBorrowsRegisters) cutlass::arch::warpgroup_reg_alloc<240>();
    constexpr bool kTakesTurns = takes_turns(kForm, kRows) && !kOverlaps;
    if (kTakesTurns && warp >= kGroupWarps) pass_turn(warp);
    T::for_each_tile(p, [&](const Tile& tile) {
      const Finisher<kRows> finisher(p, tile, warp);
      Total<kForm> totals[T::kSums] = {};
      if (T::is_narrow(tile)) {
        Multiplier<kForm, kRows, T::kNarrowRows, kOverlaps>(p, pipeline, warp, end_step - first_step).multiply(totals);
      } else {
        Multiplier<kForm, kRows, kRows, kOverlaps>(p, pipeline, warp, end_step - first_step).multiply(totals);
      }
      finisher.finish(totals, shared.finishers, is_split ? T::add_up_splits(splits, rank, warp, shared, totals) : ~0u);
    });
    if (kTakesTurns && warp < kGroupWarps) await_turn(warp);
  }
#endif
}

template <Form kForm, int kRows>
OperandMaps operand_maps(const Product& p) {
  auto swizzled_map = [&](const ByteRows& source, int count, int box) {
    return tiled_map(source.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_128B,
                     {{p.row_bytes, 1, kTileRowBytes}, {count, source.pitch, box}});
  };
  auto row_box = [&](int most) -> RowBox {
    const int rows = std::min(most, p.row_count);
    return {swizzled_map(p.rows, p.row_count, rows), rows};
  };
  auto slab_map = [&](const ByteRows& source, int step_bytes) {
    return tiled_map(
        source.data, CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_SWIZZLE_NONE,
        {{source.pitch / 4, 4, step_bytes / 4}, {p.weight_rows / kSlabChannels, source.pitch, kTileSlabs}});
  };
  make_context_current();
  OperandMaps maps{{}, {}, row_box(kRows), row_box(WarpgroupTile<kForm, kRows>::kNarrowRows)};
  if (kForm == Form::kW8A8) {
    maps.weights = swizzled_map(p.weights, p.weight_rows, kTileChannels);
  } else {
    maps.weights = slab_map(p.weights, Stage<kForm, kRows>::kSlabBytes);
    maps.records = slab_map(p.records, p.step_record_bytes());
  }
  return maps;
}

template <Form kForm, int kRows>
void enqueue_warpgroup_bands(const Product& p, int splits, const Launch& launch) {
  using T = WarpgroupTile<kForm, kRows>;
  const DeviceInfo& device = device_of(launch);
  const int tiles = p.bands * p.columns(),
            resident = splits > 1 ? device.resident_clusters[splits] : device.multiprocessors;
  // A block that has a multiprocessor to itself gets a deeper ring.
  const int together = std::min(ceil_div(tiles, resident), +T::kBlocks);
  const int fixed_bytes =
      kSwizzleBytes + sizeof(typename T::Shared) + kTileSlabs / splits * (splits - 1) * sizeof(typename T::Parcel);
  const int stage_bytes = Stage<kForm, kRows>::bytes(p);
  const int stages =
      std::min((device.shared_bytes_for(together) - fixed_bytes) / stage_bytes, +StageBarriers::kMostStages);
  const int clusters = splits > 1 ? tiles : std::min(tiles, together * resident);
  const Grid grid{dim3(clusters * splits), dim3(T::kThreads), fixed_bytes + stages * stage_bytes, splits};
  const OperandMaps maps = operand_maps<kForm, kRows>(p);
  if constexpr (overlaps_groups(kForm, kRows)) {
    if (p.step_groups > 1)
      return enqueue<multiply_by_warpgroups<kForm, kRows, true>>(grid, launch, p, maps, stages, splits);
  }
  enqueue<multiply_by_warpgroups<kForm, kRows, false>>(grid, launch, p, maps, stages, splits);
}

template <Form kForm>
void enqueue_warpgroup_tiles(const Product& p, int rows, int splits, const Launch& launch) {
  with_constant<16, 32, 64, 128, 256>(rows, [&](auto count) {
    constexpr int kRows = decltype(count)::value;
    if constexpr (kRows <= most_band_rows(kForm, true)) enqueue_warpgroup_bands<kForm, kRows>(p, splits, launch);
  });
}

}  // namespace lightop::quant_gemm::gpu
