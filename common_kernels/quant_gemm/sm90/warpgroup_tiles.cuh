// The product with wgmma and TMA. quant_gemm/gpu/product.cuh has its shape.
//
// The grid is persistent, on the pipeline of gpu/sm90/pipeline.cuh, and two consumer warpgroups multiply 64 channels
// each. Where tiles are too few to draw memory's bandwidth, a cluster splits each one's steps (split-K). Its blocks
// post their partial sums to one another, and each finishes some of the slabs, adding in a fixed order.
//
// Sharing rows over a cluster by multicast gained about 1% here, and is not used.
#pragma once

#include "gpu/sm90/tensor_map.h"
#include "quant_gemm/sm80/epilogue.cuh"
#include "quant_gemm/sm80/tactics.h"
#include "quant_gemm/sm90/mainloop.cuh"

namespace lightop::quant_gemm::gpu {

// A tile's rows are independent, so those that a box leaves out need not be written at all.
struct RowBox {
  CUtensorMap map;
  int rows;
};

struct OperandMaps {
  CUtensorMap weights, records;
  RowBox wide, narrow;
};

template <Form kForm, int kRows>
struct WarpgroupTile {
  using S = Stage<kForm, kRows>;
  static constexpr int kSums = kRows / 2, kSumRegisters = kSums * (scales_groups(kForm) ? 2 : 1);
  // The largest tiles take the producer's registers.
  using Roles = sm90::Roles<kTileSlabs / kWarpgroupWarps, warpgroup_blocks(kForm, kRows), kSumRegisters >= 128>;
  static_assert(kSums < Roles::kConsumerRegisters, "the totals must stay in registers");
  static_assert(S::kPlaneBytes % kSwizzleBytes == 0, "each plane begins where the swizzle's pattern does");
  static_assert(S::kRecords % 128 == 0, "TMA writes to multiples of 128 bytes");
  static_assert(kRows <= 256 && S::kSlabBytes / (has_nibbles(kForm) ? 4 : kSlabChannels) <= 256,
                "a box has at most 256 elements along an axis");
  // An expert's last band often has only a few rows, and then takes narrower copies and instructions.
  static constexpr int kNarrowRows = std::max(kRows / 4, kFewestBandRows);

  // A warp's sums, on their way to the block that finishes its slab.
  struct Partial {
    float4 sums[kSums / 4][kWarpSize];
  };
  // It follows the ring. In a split tile, partials follow it in turn.
  struct Shared {
    typename Epilogue<kRows>::Memory epilogues[kTileSlabs / kWarpgroupWarps];
    Pipeline::Barriers ring;
    sm90::Barrier delivered[kTileSlabs];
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

  LIGHTOP_DEVICE static void load_step(const Product& p, const OperandMaps& maps, const RowBox& box, const Tile& tile,
                                       int step, Pipeline& pipeline) {
    const auto stage = pipeline.acquire(S::filled_bytes(p) - (kRows - box.rows) * S::kPlanes * kTileRowBytes);
    // The maps of slabs count in words, for a box has at most 256 elements.
    [[maybe_unused]] const int slab = p.weight_row(tile) / kSlabChannels;
    if constexpr (has_nibbles(kForm)) {
      stage.load(S::kWeights, maps.weights, p.weight_step(step) * (S::kSlabBytes / 4), slab);
    } else {
      stage.load(S::kWeights, maps.weights, step * kTileRowBytes, p.weight_row(tile));
    }
    if constexpr (has_records(kForm)) stage.load(S::kRecords, maps.records, p.record_offset(step) / 4, slab);
    unrolled<row_planes(kForm)>([&](int plane) {
      const auto own = plane < S::kPlanes ? stage : pipeline.acquire(box.rows * kTileRowBytes);
      own.load(plane % S::kPlanes * S::kPlaneBytes, box.map, (step * row_planes(kForm) + plane) * kTileRowBytes,
               tile.first_row);
    });
  }

#if LIGHTOP_HAS_WARPGROUPS
  // Returns the slabs whose totals this block then has whole, a bit for each.
  LIGHTOP_DEVICE static uint32_t add_up_splits(int splits, int rank, int warp, Shared& shared, Total<kForm>* totals) {
    const int owner = warp & (splits - 1);
    Partial* const partials = reinterpret_cast<Partial*>(&shared + 1) + (warp - owner) / splits * (splits - 1);
    cute::cluster_wait();
    if (owner != rank) {
      unrolled<kSums / 4>([&](int i) {
        auto bits = [&](int j) { return reinterpret_cast<const float&>(totals[4 * i + j]); };
        ptx::post_to_block(owner, __cvta_generic_to_shared(&partials[(rank ^ owner) - 1].sums[i][lane_id()]),
                           __cvta_generic_to_shared(&shared.delivered[warp]), {bits(0), bits(1), bits(2), bits(3)});
      });
    } else {
      if (lane_id() == 0) shared.delivered[warp].arrive_and_expect_tx((splits - 1) * sizeof(Partial));
      shared.delivered[warp].wait(0);
#pragma unroll 1
      for (int other = 0; other < splits - 1; ++other) {
        unrolled<kSums / 4>([&](int i) {
          const float4 part = partials[other].sums[i][lane_id()];
          unrolled<4>([&](int j) { totals[4 * i + j] += reinterpret_cast<const Total<kForm>*>(&part)[j]; });
        });
      }
    }
    return ((1 << kTileSlabs) - 1) / ((1 << splits) - 1) << rank;
  }
#endif
};

template <Form kForm, int kRows, bool kOverlaps>
__global__ void __launch_bounds__((WarpgroupTile<kForm, kRows>::Roles::kThreads),
                                  (WarpgroupTile<kForm, kRows>::Roles::kBlocks))
    multiply_by_warpgroups(const __grid_constant__ Product p, const __grid_constant__ OperandMaps maps, int stages,
                           int splits) {
#if LIGHTOP_HAS_WARPGROUPS
  using T = WarpgroupTile<kForm, kRows>;
  char* const ring = sm90::aligned_shared_memory();
  const int stage_bytes = T::S::bytes(p);
  auto& shared = *reinterpret_cast<typename T::Shared*>(ring + stages * stage_bytes);
  if (threadIdx.x == 0) {
    shared.ring.init();
    unrolled<kTileSlabs>([&](int slab) { shared.delivered[slab].init(1); });
  }
  if (T::Roles::is_first_producer_thread()) {
    sm90::prefetch_maps(maps.weights, maps.wide.map);
    if (has_records(kForm)) sm90::prefetch_maps(maps.records);
  }
  sm90::publish_barriers();
  const bool is_split = kRows <= kMostSplitRows && splits > 1;
  if (is_split) cute::cluster_arrive_relaxed();

  ptx::await_previous_kernel();
  Pipeline pipeline(ring, stages, stage_bytes, shared.ring);
  const int rank = cute::block_rank_in_cluster();
  const int first_step = p.steps * rank >> __ffs(splits) - 1, end_step = p.steps * (rank + 1) >> __ffs(splits) - 1;
  auto produce = [&] {
    T::for_each_tile(p, [&](const Tile& tile) {
      const RowBox& box = T::is_narrow(tile) ? maps.narrow : maps.wide;
#pragma unroll 1
      for (int step = first_step; step < end_step; ++step) T::load_step(p, maps, box, tile, step, pipeline);
    });
  };
  auto consume = [&](int warp) {
    constexpr bool kTakesTurns = takes_turns(kForm, kRows) && !kOverlaps;
    if (kTakesTurns) PingPong(warp).begin();
    T::for_each_tile(p, [&](const Tile& tile) {
      const Epilogue<kRows> epilogue(p, tile, warp);
      Total<kForm> totals[T::kSums] = {};
      if (T::is_narrow(tile)) {
        Mainloop<kForm, kRows, T::kNarrowRows, kOverlaps>(p, pipeline, warp, end_step - first_step).multiply(totals);
      } else {
        Mainloop<kForm, kRows, kRows, kOverlaps>(p, pipeline, warp, end_step - first_step).multiply(totals);
      }
      epilogue.finish(totals, shared.epilogues, is_split ? T::add_up_splits(splits, rank, warp, shared, totals) : ~0u);
    });
    if (kTakesTurns) PingPong(warp).end();
  };
  T::Roles::run(produce, consume);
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
  OperandMaps maps{{}, {}, row_box(kRows), row_box(WarpgroupTile<kForm, kRows>::kNarrowRows)};
  maps.weights = has_nibbles(kForm) ? slab_map(p.weights, Stage<kForm, kRows>::kSlabBytes)
                                    : swizzled_map(p.weights, p.weight_rows, kTileChannels);
  if (has_records(kForm)) maps.records = slab_map(p.records, p.step_record_bytes());
  return maps;
}

template <Form kForm, int kRows>
void enqueue_warpgroup_bands(const Product& p, int splits, const Launch& launch) {
  using T = WarpgroupTile<kForm, kRows>;
  const DeviceInfo& device = device_of(launch);
  const int tiles = p.bands * p.columns(),
            resident = splits > 1 ? device.resident_clusters[splits] : device.multiprocessors;
  // A block that has a multiprocessor to itself gets a deeper ring.
  const int together = std::min(ceil_div(tiles, resident), +T::Roles::kBlocks);
  const int fixed_bytes = sizeof(typename T::Shared) + kTileSlabs / splits * (splits - 1) * sizeof(typename T::Partial);
  const int stage_bytes = Stage<kForm, kRows>::bytes(p);
  const int stages = Pipeline::stages_in(device.shared_bytes_for(together) - fixed_bytes, stage_bytes);
  const int clusters = splits > 1 ? tiles : std::min(tiles, together * resident);
  const Grid grid{dim3(clusters * splits), dim3(T::Roles::kThreads), fixed_bytes + stages * stage_bytes, splits, true};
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
    if constexpr (has_kernel(kForm, {kRows, true})) enqueue_warpgroup_bands<kForm, kRows>(p, splits, launch);
  });
}

}  // namespace lightop::quant_gemm::gpu
