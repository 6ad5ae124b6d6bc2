// Dense convolution with mma.sync, on CUTLASS's atoms. conv/sm80/implicit_gemm.h has the product.
//
// A block takes one tile. Its threads gather each stage with asynchronous copies, a few stages ahead of the
// multiplications. The sums then pass through shared memory, so that bias, residual and activation work on whole
// 16-byte chunks of the result.
#pragma once

#include <cute/tensor.hpp>

#include "conv/sm80/implicit_gemm.h"
#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"

namespace lightop::conv::gpu {

template <Dtype kDtype, int kRows, int kColumns>
struct WarpTile {
  static constexpr int kThreads = 2 * kRows, kChunk = 8, kChunksPerRow = kTileDepth / kChunk;
  static constexpr int kStageBytes = (kRows + kColumns) * kTileRowBytes, kStages = kRows == 128 ? 3 : 4;
  static constexpr int kMostBlocks = kColumns >= 96 ? 2 : 3;  // for which a multiprocessor has registers
  // The padding keeps the rows of a fragment in different banks.
  static constexpr int kSumPitch = kColumns + 8;
  // A warp takes its filters 16 at a time.
  static constexpr int kWarpsAcross = kColumns % 32 == 0 ? 2 : 1, kWarpsDown = kThreads / kWarpSize / kWarpsAcross;

  static constexpr bool kIsHalf = kDtype == LIGHTOP_FLOAT16;
  using Element = std::conditional_t<kIsHalf, cute::half_t, cute::bfloat16_t>;
  using Atom = std::conditional_t<kIsHalf, cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Mma =
      decltype(cute::make_tiled_mma(Atom{}, cute::Layout<cute::Shape<cute::Int<kWarpsDown>, cute::Int<kWarpsAcross>>>{},
                                    cute::Tile<cute::Int<16 * kWarpsDown>, cute::Int<16 * kWarpsAcross>, cute::_16>{}));
  using Extents = cute::Shape<cute::Int<kRows>, cute::Int<kColumns>>;
  using Sums = decltype(cute::partition_fragment_C(Mma{}, Extents{}));

  // Each thread copies the same chunk of a few rows of each matrix.
  class Gatherer {
   public:
    LIGHTOP_DEVICE Gatherer(const ImplicitGemm& p, ImplicitGemm::Corner corner, uint32_t stages) : p_(p) {
      const int row = threadIdx.x / kChunksPerRow;
      place_ = stages + row * kTileRowBytes + (threadIdx.x ^ row) % kChunksPerRow * 16;
      depth_ = threadIdx.x % kChunksPerRow * kChunk, filter_ = corner.filter + row;
      unrolled<kOwnRows>([&](int i) {
        const auto [sample, top, left] = p.window_of(min(corner.pixel + row + i * kRowsAtOnce, p.pixels - 1));
        tops_[i] = top, lefts_[i] = left, samples_[i] = sample * p.height;
      });
    }

    LIGHTOP_DEVICE void copy_step(int stage) {
      const bool has_depth = depth_ < p_.depth;
      const int tap = p_.by_in_channels.quotient(depth_), ky = p_.by_kernel_w.quotient(tap);
      const int down = ky * p_.dilation_h, across = (tap - ky * p_.kernel_w) * p_.dilation_w;
      const char *channels = p_.x + 2u * (depth_ - tap * p_.in_channels), *weights = p_.filter + 2u * depth_;
      unrolled<kOwnRows>([&](int i) {
        const uint32_t target = place_ + stage * kStageBytes + i * kRowsAtOnce * kTileRowBytes;
        const uint32_t y = tops_[i] + down, x = lefts_[i] + across, filter = filter_ + i * kRowsAtOnce;
        const bool inside = has_depth && y < static_cast<uint32_t>(p_.height) && x < static_cast<uint32_t>(p_.width);
        ptx::copy_async<16>(target, channels + wide_product((samples_[i] + y) * p_.width + x, 2u * p_.in_channels),
                            inside ? 16 : 0);
        if (kColumns < kRows && threadIdx.x / kChunksPerRow + i * kRowsAtOnce >= kColumns) return;
        ptx::copy_async<16>(target + kRows * kTileRowBytes, weights + wide_product(filter, 2u * p_.depth),
                            has_depth && filter < static_cast<uint32_t>(p_.out_channels) ? 16 : 0);
      });
      depth_ += kTileDepth;
    }

   private:
    static constexpr int kRowsAtOnce = kThreads / kChunksPerRow, kOwnRows = kRows / kRowsAtOnce;

    const ImplicitGemm& p_;
    uint32_t place_;
    int depth_, filter_;
    int tops_[kOwnRows], lefts_[kOwnRows], samples_[kOwnRows];  // the last in rows
  };

  LIGHTOP_DEVICE static void multiply(const Element* stage, Sums& sums) {
    using namespace cute;
    const auto atom =
        composition(Swizzle<3, 3, 3>{}, Layout<Shape<_8, Int<kTileDepth>>, Stride<Int<kTileDepth>, _1>>{});
    const auto a = make_tensor(make_smem_ptr(stage), tile_to_shape(atom, Shape<Int<kRows>, Int<kTileDepth>>{}));
    const auto b = make_tensor(make_smem_ptr(stage + kRows * kTileDepth),
                               tile_to_shape(atom, Shape<Int<kColumns>, Int<kTileDepth>>{}));
    const Mma mma;
    const Copy_Atom<SM75_U32x4_LDSM_N, Element> load_matrices;
    const auto load_a = make_tiled_copy_A(load_matrices, mma).get_slice(threadIdx.x);
    const auto load_b = make_tiled_copy_B(load_matrices, mma).get_slice(threadIdx.x);
    auto own_a = mma.get_slice(threadIdx.x).partition_fragment_A(a);
    auto own_b = mma.get_slice(threadIdx.x).partition_fragment_B(b);
#pragma unroll
    for (int k = 0; k < kTileDepth / 16; ++k) {
      copy(load_matrices, load_a.partition_S(a)(_, _, k), load_a.retile_D(own_a)(_, _, k));
      copy(load_matrices, load_b.partition_S(b)(_, _, k), load_b.retile_D(own_b)(_, _, k));
      gemm(mma, own_a(_, _, k), own_b(_, _, k), sums);
    }
  }

  LIGHTOP_DEVICE static void lay_out(const Sums& sums, float* rows) {
    using namespace cute;
    const auto tile = make_tensor(make_smem_ptr(rows), Layout<Extents, Stride<Int<kSumPitch>, _1>>{});
    copy(AutoVectorizingCopyWithAssumedAlignment<64>{}, sums, Mma{}.get_slice(threadIdx.x).partition_C(tile));
  }

  // Each thread keeps its chunk of channels, and loads its residuals a row ahead.
  LIGHTOP_DEVICE static void finish(const ImplicitGemm& p, ImplicitGemm::Corner corner, const float* sums,
                                    const float* biases) {
    constexpr int kLanes = kColumns / kChunk, kRowsApart = kThreads / kLanes;
    const int column = threadIdx.x % kLanes * kChunk, channel = corner.filter + column;
    const bool has_rows = channel < p.out_channels && threadIdx.x < kRowsApart * kLanes;
    const int rows = has_rows ? min(kRows, p.pixels - corner.pixel) : 0;
    auto load_residual = [&](int row) {
      return p.residual && row < rows
                 ? load_whole<kChunk>(p.residual + p.byte_offset(corner.pixel + row, channel), kDtype)
                 : RawChunk<kChunk>{};
    };
    const Chunk<kChunk> bias = load_floats<kChunk>(biases + column);
    RawChunk<kChunk> residual = load_residual(threadIdx.x / kLanes);
#pragma unroll 1
    for (int row = threadIdx.x / kLanes; row < rows; row += kRowsApart) {
      Chunk<kChunk> z = load_floats<kChunk>(sums + row * kSumPitch + column);
      add(z, bias);
      if (p.residual) add(z, unpack(residual, kDtype)), residual = load_residual(row + kRowsApart);
      store_whole(p.y + p.byte_offset(corner.pixel + row, channel), kDtype, pack(p.activate(z), kDtype));
    }
  }
};

template <Dtype kDtype, int kRows, int kColumns>
__global__ void __launch_bounds__(2 * kRows, (WarpTile<kDtype, kRows, kColumns>::kMostBlocks))
    convolve_by_warps(const __grid_constant__ ImplicitGemm p) {
  using T = WarpTile<kDtype, kRows, kColumns>;
  __shared__ __align__(16) float biases[kColumns];
  const auto corner = p.corner_of<kRows, kColumns>(blockIdx.x);
  const uint32_t stages = pinned_address(ptx::dynamic_shared_memory());
  const int steps = ceil_div(p.depth, kTileDepth);
  typename T::Gatherer gatherer(p, corner, stages);
  auto request = [&](int step, int stage) {
    if (step < steps) gatherer.copy_step(stage);
    ptx::end_copy_batch();
  };
#pragma unroll 1
  for (int step = 0; step < T::kStages - 1; ++step) request(step, step);
  if (threadIdx.x < kColumns) biases[threadIdx.x] = p.bias_at(corner.filter + threadIdx.x);

  // While one stage is multiplied, the one before it is filled again.
  typename T::Sums sums;
  cute::clear(sums);
#pragma unroll 1
  for (int step = 0, stage = 0, spent = T::kStages - 1; step < steps; ++step) {
    ptx::await_copy_batches<T::kStages - 2>();
    __syncthreads();
    request(step + T::kStages - 1, spent);
    T::multiply(shared_at<typename T::Element>(stages + stage * T::kStageBytes), sums);
    spent = stage, stage = stage + 1 == T::kStages ? 0 : stage + 1;
  }

  __syncthreads();
  T::lay_out(sums, shared_at<float>(stages));
  __syncthreads();
  T::finish(p, corner, shared_at<float>(stages), biases);
}

template <Dtype kDtype>
void enqueue_warp_tiles(const ImplicitGemm& p, TileShape tile, const Launch& launch) {
  with_constant<48, 64, 80, 96, 128>(tile.columns, [&](auto columns) {
    constexpr int kColumns = decltype(columns)::value, kRows = kColumns == 64 ? 64 : 128;
    using T = WarpTile<kDtype, kRows, kColumns>;
    const int bytes =
        std::max(std::min(ceil_div(p.depth, kTileDepth), int{T::kStages}) * T::kStageBytes, kRows * T::kSumPitch * 4);
    enqueue<convolve_by_warps<kDtype, kRows, kColumns>>({dim3(p.tiles), dim3(T::kThreads), bytes}, launch, p);
  });
}

}  // namespace lightop::conv::gpu
