// Dense convolution with wgmma and TMA. conv/sm80/implicit_gemm.h has the product.
//
// The grid is persistent, on the pipeline of gpu/sm90/pipeline.cuh. The copy engine gathers each stage, and a consumer
// warpgroup multiplies for each 64 pixels. Each of its warps then finishes its own 16 pixels, a piece at a time through
// shared memory, so that stores are whole cache lines and no warp waits for another.
#pragma once

#include "conv/sm90/tensor_maps.h"
#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"
#include "gpu/sm90/mainloop.cuh"
#include "gpu/sm90/roles.cuh"

namespace lightop::conv::gpu {

template <Dtype kDtype, int kRows, int kColumns>
struct WarpgroupTile {
  using Mma = sm90::Wgmma<kDtype, kColumns>;
  using Roles = sm90::Roles<kRows / Mma::kM, warpgroup_blocks({kRows, kColumns, true})>;
  using Pipeline = sm90::Pipeline<8, Roles::kConsumerWarps>;
  using Sums = float[Mma::kAccumulators];

  // A stage has the pixels, and then the filters.
  static constexpr int kPixels = 0, kFilters = kRows * kTileRowBytes, kStageBytes = kFilters + kColumns * kTileRowBytes;
  static constexpr int kPieceRows = 8, kPieceColumns = 64, kChunk = 8;

  static_assert(kRows % Mma::kM == 0 && kColumns % kPieceColumns == 0);
  static_assert(kStageBytes % kSwizzleBytes == 0, "each stage begins where the swizzle's pattern does");
  static_assert(Mma::kAccumulators < Roles::kConsumerRegisters, "the sums must stay in registers");

  struct alignas(16) WarpMemory {
    uint32_t piece[kPieceRows][kPieceColumns / 2 + 4];  // the padding puts its rows in different banks
    float biases[kColumns];
    int first_filter;  // of those
  };
  struct Shared {
    WarpMemory warps[Roles::kConsumerWarps];
    typename Pipeline::Barriers ring;
  };

  // A step is kTileDepth channels of one tap.
  LIGHTOP_DEVICE static int steps(const ImplicitGemm& p) {
    return p.kernel_h * p.kernel_w * ceil_div(p.in_channels, kTileDepth);
  }

  LIGHTOP_DEVICE static void load_steps(const ImplicitGemm& p, const TensorMaps& maps, ImplicitGemm::Corner corner,
                                        Pipeline& pipeline) {
    const auto [sample, top, left] = p.window_of(corner.pixel);
#pragma unroll 1
    for (int ky = 0, kx = 0, channel = 0; ky < p.kernel_h;) {
      const auto stage = pipeline.acquire(kStageBytes);
      stage.load_im2col(kPixels, maps.image, channel, left, top, sample, kx * p.dilation_w, ky * p.dilation_h);
      stage.load(kFilters, maps.filter, channel, ky * p.kernel_w + kx, corner.filter);
      if ((channel += kTileDepth) < p.in_channels) continue;
      channel = 0;
      if (++kx == p.kernel_w) kx = 0, ++ky;
    }
  }

  LIGHTOP_DEVICE static void begin_with_biases(const ImplicitGemm& p, int first_filter, WarpMemory& memory,
                                               Sums& sums) {
    if (p.bias && memory.first_filter != first_filter) {
      RawChunk<1> raws[kColumns / kWarpSize];
      unrolled<kColumns / kWarpSize>(
          [&](int i) { raws[i] = p.bias.load_one(min(first_filter + i * kWarpSize + lane_id(), p.out_channels - 1)); });
      __syncwarp();
      unrolled<kColumns / kWarpSize>([&](int i) { memory.biases[i * kWarpSize + lane_id()] = p.bias.value(raws[i]); });
      if (lane_id() == 0) memory.first_filter = first_filter;
      __syncwarp();
    }
    unrolled<kColumns / 8>([&](int i) {
      const Chunk<2> pair = p.bias ? load_floats<2>(memory.biases + 8 * i + lane_id() % 4 * 2) : Chunk<2>{};
      unrolled<4>([&](int j) { sums[4 * i + j] = pair[j % 2]; });
    });
  }

  // Piece i is the upper or lower 8 of the warp's pixels, and the (i / 2)th 64 filters. A lane has pairs of one of its
  // rows for the arithmetic, and chunks of two for memory. Shared memory is the bottleneck, so pieces change from one
  // form to the other in 16 bits. Residuals are loaded a piece ahead.
  class Epilogue {
   public:
    LIGHTOP_DEVICE Epilogue(const ImplicitGemm& p, ImplicitGemm::Corner corner, int warp, WarpMemory& memory)
        : p_(p),
          memory_(memory),
          pixel_(corner.pixel + 16 * warp + lane_id() / 8),
          channel_(corner.filter + lane_id() % 8 * kChunk),
          pieces_(2 * ceil_div(min(kColumns, p.out_channels - corner.filter), kPieceColumns)) {
      load_residuals(0);
    }

    LIGHTOP_DEVICE void finish(const Sums& sums) {
#pragma unroll 1
      for (int piece = 0; piece < pieces_; ++piece) {
        Chunk<2 * kPairs> z{};
        unrolled<2 * kColumns / kPieceColumns>([&](int each) {
          if (piece != each) return;
          unrolled<2 * kPairs>([&](int i) { z[i] = sums[4 * (each / 2 * kPairs + i / 2) + each % 2 * 2 + i % 2]; });
        });
        if (p_.residual) {
          unrolled<2>([&](int half) { store_whole(chunk(half), kDtype, residuals_[half]); });
          __syncwarp();
          if (piece + 1 < pieces_) load_residuals(piece + 1);
          unrolled<kPairs>([&](int i) {
            const float2 residual = unpack_pair(pair(i), kDtype);
            z[2 * i] += residual.x, z[2 * i + 1] += residual.y;
          });
        }
        z = p_.activate(z);
        unrolled<kPairs>([&](int i) { pair(i) = pack_pair(z[2 * i], z[2 * i + 1], kDtype); });
        __syncwarp();
        RawChunk<kChunk> results[2];
        unrolled<2>([&](int half) { results[half] = load_whole<kChunk>(chunk(half), kDtype); });
        __syncwarp();
        for_each_chunk(piece, [&](int half, int64_t offset) { store_whole(p_.y + offset, kDtype, results[half]); });
      }
    }

   private:
    static constexpr int kPairs = kPieceColumns / 8;

    LIGHTOP_DEVICE uint32_t& pair(int i) const { return memory_.piece[lane_id() / 4][4 * i + lane_id() % 4]; }
    LIGHTOP_DEVICE char* chunk(int half) const {
      return reinterpret_cast<char*>(&memory_.piece[lane_id() / 8 + 4 * half][lane_id() % 8 * 4]);
    }

    template <class Body>
    LIGHTOP_DEVICE void for_each_chunk(int piece, Body body) const {
      unrolled<2>([&](int half) {
        const int pixel = pixel_ + piece % 2 * kPieceRows + 4 * half, channel = channel_ + piece / 2 * kPieceColumns;
        if (pixel < p_.pixels && channel < p_.out_channels) body(half, p_.byte_offset(pixel, channel));
      });
    }

    LIGHTOP_DEVICE void load_residuals(int piece) {
      if (!p_.residual) return;
      for_each_chunk(piece, [&](int half, int64_t offset) {
        residuals_[half] = load_whole<kChunk>(p_.residual + offset, kDtype);
      });
    }

    const ImplicitGemm& p_;
    WarpMemory& memory_;
    int pixel_, channel_, pieces_;
    RawChunk<kChunk> residuals_[2] = {};
  };
};

template <Dtype kDtype, int kRows, int kColumns>
__global__ void __launch_bounds__((WarpgroupTile<kDtype, kRows, kColumns>::Roles::kThreads),
                                  (WarpgroupTile<kDtype, kRows, kColumns>::Roles::kBlocks))
    convolve_by_warpgroups(const __grid_constant__ ImplicitGemm p, const __grid_constant__ TensorMaps maps,
                           int stages) {
#if LIGHTOP_HAS_WARPGROUPS
  using T = WarpgroupTile<kDtype, kRows, kColumns>;
  char* const ring = sm90::aligned_shared_memory();
  auto& shared = *reinterpret_cast<typename T::Shared*>(ring + stages * T::kStageBytes);
  if (threadIdx.x == 0) shared.ring.init();
  if (threadIdx.x < T::Roles::kConsumerWarps) shared.warps[threadIdx.x].first_filter = -1;
  if (T::Roles::is_first_producer_thread()) sm90::prefetch_maps(maps.image, maps.filter);
  sm90::publish_barriers();

  typename T::Pipeline pipeline(ring, stages, T::kStageBytes, shared.ring);
  auto produce = [&] {
#pragma unroll 1
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x)
      T::load_steps(p, maps, p.corner_of<kRows, kColumns>(tile), pipeline);
  };
  auto consume = [&](int warp) {
#pragma unroll 1
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      const auto corner = p.corner_of<kRows, kColumns>(tile);
      typename T::Epilogue epilogue(p, corner, warp, shared.warps[warp]);
      typename T::Sums sums;
      T::begin_with_biases(p, corner.filter, shared.warps[warp], sums);
      sm90::multiply_stages<typename T::Mma, T::kPixels, T::kFilters>(pipeline, T::steps(p), warp, sums);
      epilogue.finish(sums);
    }
  };
  T::Roles::run(produce, consume);
#endif
}

template <Dtype kDtype>
void enqueue_warpgroup_tiles(const ImplicitGemm& p, TileShape tile, const Launch& launch) {
  const DeviceInfo& device = device_of(launch);
  const TensorMaps maps(p, tile);
  with_constant<64, 128>(tile.rows, [&](auto rows) {
    with_constant<64, 128>(tile.columns, [&](auto columns) {
      constexpr int kRows = decltype(rows)::value, kColumns = decltype(columns)::value;
      using T = WarpgroupTile<kDtype, kRows, kColumns>;
      // Blocks that share a multiprocessor finish while others multiply. One on its own gets a deeper ring.
      const int sharing = std::min<int>(ceil_div(p.tiles, device.multiprocessors), +T::Roles::kBlocks);
      const int fixed_bytes = sizeof(typename T::Shared);
      const int stages = T::Pipeline::stages_in(device.shared_bytes_for(sharing) - fixed_bytes, T::kStageBytes);
      const Grid grid{dim3(std::min(p.tiles, sharing * device.multiprocessors)), dim3(T::Roles::kThreads),
                      fixed_bytes + stages * T::kStageBytes};
      enqueue<convolve_by_warpgroups<kDtype, kRows, kColumns>>(grid, launch, p, maps, stages);
    });
  });
}

}  // namespace lightop::conv::gpu
