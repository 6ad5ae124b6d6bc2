// Dense convolution with wgmma and TMA, on CUTLASS's atoms and barriers. conv/sm80/implicit_gemm.h has the product.
//
// The grid is persistent. One thread of a block has the copy engine gather each stage, and runs ahead into the next
// tiles. A warpgroup multiplies for each 64 pixels. Each of its warps then finishes its own 16 pixels, a piece at a
// time through shared memory, so that stores are whole cache lines and no warp waits for another.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>

#include "conv/sm90/tensor_maps.h"
#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"
#include "gpu/sm90/ring.cuh"

namespace lightop::conv::gpu {

template <Dtype kDtype, int kRows, int kColumns>
struct WarpgroupTile {
  static constexpr int kWarps = kRows / 16, kThreads = (kWarps + 1) * kWarpSize, kMostStages = 8;
  static constexpr int kMostBlocks = warpgroup_blocks({kRows, kColumns, true});
  static constexpr int kStageBytes = (kRows + kColumns) * kTileRowBytes;
  static constexpr int kPieceRows = 8, kPieceColumns = 64, kChunk = 8;

  using Element = std::conditional_t<kDtype == LIGHTOP_FLOAT16, cute::half_t, cute::bfloat16_t>;
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<Element, Element, float,
                                 cute::Shape<cute::_64, cute::Int<kColumns>, cute::Int<kTileDepth>>>(),
      cute::Layout<cute::Shape<cute::Int<kRows / 64>, cute::_1, cute::_1>>{}));
  using Sums = decltype(cute::partition_fragment_C(Mma{}, cute::Shape<cute::Int<kRows>, cute::Int<kColumns>>{}));
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

  struct alignas(16) WarpMemory {
    uint32_t piece[kPieceRows][kPieceColumns / 2 + 4];  // the padding puts its rows in different banks
    float biases[kColumns];
    int first_filter;  // of those
  };
  struct Shared {
    WarpMemory warps[kWarps];
    Barrier filled[kMostStages], emptied[kMostStages];
  };

  LIGHTOP_DEVICE static void gather(const ImplicitGemm& p, const TensorMaps& maps, ImplicitGemm::Corner corner,
                                    Shared& shared, StageRing& ring) {
    const auto [sample, top, left] = p.window_of(corner.pixel);
#pragma unroll 1
    for (int ky = 0, kx = 0, channel = 0; ky < p.kernel_h; ring.advance()) {
      shared.emptied[ring.stage].wait(ring.phase ^ 1);
      shared.filled[ring.stage].arrive_and_expect_tx(kStageBytes);
      auto* filled = reinterpret_cast<uint64_t*>(&shared.filled[ring.stage]);
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&maps.image, filled, ring.current(), channel, left, top, sample,
                                          kx * p.dilation_w, ky * p.dilation_h);
      cute::SM90_TMA_LOAD_3D::copy(&maps.filter, filled, static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   ring.current() + kRows * kTileRowBytes, channel, ky * p.kernel_w + kx,
                                   corner.filter);
      if ((channel += kTileDepth) < p.in_channels) continue;
      channel = 0;
      if (++kx == p.kernel_w) kx = 0, ++ky;
    }
  }

  template <int kCount>
  LIGHTOP_DEVICE static auto swizzled(const char* first) {
    using namespace cute;
    const auto layout = tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Shape<Int<kCount>, Int<kTileDepth>>{});
    return make_tensor(make_smem_ptr(reinterpret_cast<const Element*>(first)), layout);
  }

  // One step is in flight while the next is issued.
  LIGHTOP_DEVICE static void multiply(const ImplicitGemm& p, int warp, Shared& shared, StageRing& ring, Sums& sums) {
    using namespace cute;
    Mma mma;
    const auto own = mma.get_slice(warp / 4 * 4 * kWarpSize);
    const int steps = p.kernel_h * p.kernel_w * ::lightop::ceil_div(p.in_channels, kTileDepth);
    int spent = 0;
    warpgroup_fence_operand(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, spent = ring.stage, ring.advance()) {
      const auto a = own.make_fragment_A(own.partition_A(swizzled<kRows>(ring.current())));
      const auto b = own.make_fragment_B(own.partition_B(swizzled<kColumns>(ring.current() + kRows * kTileRowBytes)));
      shared.filled[ring.stage].wait(ring.phase);
      warpgroup_arrive();
      gemm(mma, a, b, sums);
      warpgroup_commit_batch();
      warpgroup_wait<1>();
      if (step > 0 && lane_id() == 0) shared.emptied[spent].arrive();
    }
    warpgroup_wait<0>();
    warpgroup_fence_operand(sums);
    if (lane_id() == 0) shared.emptied[spent].arrive();
  }

  // For each 8 filters, a lane of wgmma has two sums of an upper row and then two of
  // a lower.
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
      unrolled<4>([&](int j) { sums(4 * i + j) = pair[j % 2]; });
    });
  }

  // Piece i is the upper or lower 8 of the warp's pixels, and the (i / 2)th 64
  // filters. A lane has pairs of one of its rows for the arithmetic, and chunks of
  // two for memory. Shared memory is the bottleneck, so pieces change from one form
  // to the other in 16 bits. Residuals are loaded a piece ahead.
  class Finisher {
   public:
    LIGHTOP_DEVICE Finisher(const ImplicitGemm& p, ImplicitGemm::Corner corner, int warp, WarpMemory& memory)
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
          unrolled<2 * kPairs>([&](int i) { z[i] = sums(4 * (each / 2 * kPairs + i / 2) + each % 2 * 2 + i % 2); });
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
__global__ void __launch_bounds__((WarpgroupTile<kDtype, kRows, kColumns>::kThreads),
                                  (WarpgroupTile<kDtype, kRows, kColumns>::kMostBlocks))
    convolve_by_warpgroups(const __grid_constant__ ImplicitGemm p, const __grid_constant__ TensorMaps maps,
                           int stages) {
#if LIGHTOP_HAS_WARPGROUPS
  using T = WarpgroupTile<kDtype, kRows, kColumns>;
  StageRing ring(stages, T::kStageBytes);
  auto& shared = *reinterpret_cast<typename T::Shared*>(ring.end());
  // The shuffle tells the compiler that it is uniform.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (threadIdx.x < T::kMostStages) shared.filled[threadIdx.x].init(1), shared.emptied[threadIdx.x].init(T::kWarps);
  if (threadIdx.x < T::kWarps) shared.warps[threadIdx.x].first_filter = -1;
  if (threadIdx.x == T::kWarps * kWarpSize)
    cute::prefetch_tma_descriptor(&maps.image), cute::prefetch_tma_descriptor(&maps.filter);
  cutlass::arch::fence_view_async_shared();
  __syncthreads();

  if (warp == T::kWarps) {
    if (!cute::elect_one_sync()) return;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x)
      T::gather(p, maps, p.corner_of<kRows, kColumns>(tile), shared, ring);
    return;
  }
#pragma unroll 1
  for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const auto corner = p.corner_of<kRows, kColumns>(tile);
    typename T::Finisher finisher(p, corner, warp, shared.warps[warp]);
    typename T::Sums sums;
    T::begin_with_biases(p, corner.filter, shared.warps[warp], sums);
    T::multiply(p, warp, shared, ring, sums);
    finisher.finish(sums);
  }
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
      const int sharing = std::min<int>(ceil_div(p.tiles, device.multiprocessors), T::kMostBlocks);
      const int fixed_bytes = sizeof(typename T::Shared) + kSwizzleBytes;
      const int stages =
          std::min((device.shared_bytes_for(sharing) - fixed_bytes) / T::kStageBytes, int{T::kMostStages});
      const Grid grid{dim3(std::min(p.tiles, sharing * device.multiprocessors)), dim3(T::kThreads),
                      fixed_bytes + stages * T::kStageBytes};
      enqueue<convolve_by_warpgroups<kDtype, kRows, kColumns>>(grid, launch, p, maps, stages);
    });
  });
}

}  // namespace lightop::conv::gpu
