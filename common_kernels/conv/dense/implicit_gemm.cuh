// Dense convolution on tensor cores, as the product of [pixels, taps * channels] and the filter's rows.
//
// The first matrix is never made: asynchronous copies gather its tiles from the image, with zeros for the padding,
// a few stages ahead of the multiplications. Those are CUTLASS's (conv/dense/multipliers.cuh). The sums then pass
// through shared memory, so that bias, residual and activation work on whole 16-byte chunks of the result.
#pragma once

#include "conv/dense/multipliers.cuh"
#include "conv/dense/tiles.h"
#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"

namespace lightop::gpu {

// For bytes that will soon be wanted again. Otherwise as ptx::copy_async<16>.
LIGHTOP_DEVICE void copy_through_l1(uint32_t shared, const char* global, int source_bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(source_bytes)
               : "memory");
}

template <Dtype kDtype, int kRows, int kColumns>
struct GemmTile {
  static constexpr int kThreads = 2 * kRows, kChunk = 8, kChunksPerRow = kTileDepth / kChunk,
                       kRowBytes = 2 * kTileDepth;
  static constexpr int kRowsAtOnce = kThreads / kChunksPerRow;
  static constexpr int kStageBytes = (kRows + kColumns) * kRowBytes, kStages = kRows + kColumns > 192 ? 3 : 4;
  // The padding keeps the rows of a fragment in different banks.
  static constexpr int kSumPitch = kColumns + 8;

  static int shared_bytes(int steps) {
    return std::max(std::min(steps, kStages) * kStageBytes, kRows * kSumPitch * 4) + kSwizzleBytes;
  }

  // Each thread copies the same chunk of a few rows of each matrix.
  class Gatherer {
   public:
    LIGHTOP_DEVICE Gatherer(const ImplicitGemm& p, int first_pixel, int first_filter, uint32_t stages)
        : p_(p), depth_(threadIdx.x % kChunksPerRow * kChunk) {
      const int row = threadIdx.x / kChunksPerRow;
      // The 128-byte swizzle, which both kinds of multiplier read.
      place_ = stages + row * kRowBytes + (threadIdx.x ^ row) % kChunksPerRow * 16;
      unrolled<kImageRows>([&](int i) {
        const unsigned pixel = min(first_pixel + row + i * kRowsAtOnce, p.pixels - 1);
        const unsigned line = p.by_out_width.quotient(pixel), sample = p.by_out_height.quotient(line);
        tops_[i] = (line - sample * p.out_height) * p.stride_h - p.pad_top;
        lefts_[i] = (pixel - line * p.out_width) * p.stride_w - p.pad_left;
        windows_[i] = p.x + ((int64_t{sample} * p.height + tops_[i]) * p.width + lefts_[i]) * p.in_channels * 2;
      });
      filter_ = first_filter + row;
      find_tap();
    }

    LIGHTOP_DEVICE void copy_step(int stage) {
      const uint32_t target = place_ + stage * kStageBytes;
      const bool has_depth = depth_ < p_.depth;
      const int64_t tap_offset = ((int64_t{down_} * p_.width + across_) * p_.in_channels + channel_) * 2;
      unrolled<kImageRows>([&](int i) {
        const bool inside = has_depth && static_cast<unsigned>(tops_[i] + down_) < static_cast<unsigned>(p_.height) &&
                            static_cast<unsigned>(lefts_[i] + across_) < static_cast<unsigned>(p_.width);
        if (p_.through_l1 & 1)
          copy_through_l1(target + i * kRowsAtOnce * kRowBytes, windows_[i] + tap_offset, inside ? 16 : 0);
        else
          ptx::copy_async<16>(target + i * kRowsAtOnce * kRowBytes, windows_[i] + tap_offset, inside ? 16 : 0);
      });
      const char* weights = p_.filter + 2 * int64_t{depth_};
      unrolled<kColumns / kRowsAtOnce>([&](int i) {
        const int filter = filter_ + i * kRowsAtOnce;
        if (p_.through_l1 & 2)
          copy_through_l1(target + (kRows + i * kRowsAtOnce) * kRowBytes, weights + wide_product(filter, 2u * p_.depth),
                          has_depth && filter < p_.out_channels ? 16 : 0);
        else
          ptx::copy_async<16>(target + (kRows + i * kRowsAtOnce) * kRowBytes,
                              weights + wide_product(filter, 2u * p_.depth),
                              has_depth && filter < p_.out_channels ? 16 : 0);
      });
      depth_ += kTileDepth;
      find_tap();
    }

   private:
    static constexpr int kImageRows = kRows / kRowsAtOnce;

    LIGHTOP_DEVICE void find_tap() {
      const unsigned at = min(depth_, p_.depth - 1), tap = p_.by_in_channels.quotient(at),
                     ky = p_.by_kernel_w.quotient(tap);
      channel_ = at - tap * p_.in_channels, down_ = ky * p_.dilation_h,
      across_ = (tap - ky * p_.kernel_w) * p_.dilation_w;
    }

    const ImplicitGemm& p_;
    uint32_t place_;
    int depth_, channel_, down_, across_, filter_;
    int tops_[kImageRows], lefts_[kImageRows];
    const char* windows_[kImageRows];
  };

  // Each thread keeps its chunk of channels, and loads its residuals a row ahead.
  LIGHTOP_DEVICE static void finish(const ImplicitGemm& p, int first_pixel, int first_filter, const float* sums,
                                    const float* biases) {
    constexpr int kLanes = kColumns / kChunk, kRowsApart = kThreads / kLanes;
    const int column = threadIdx.x % kLanes * kChunk, channel = first_filter + column;
    const int rows = channel < p.out_channels ? min(kRows, p.pixels - first_pixel) : 0;
    auto floats_at = [&](const float* row) {
      return unpack(load_whole<kChunk>(reinterpret_cast<const char*>(row + column), LIGHTOP_FLOAT32), LIGHTOP_FLOAT32);
    };
    auto offset_of = [&](int row) { return 2 * (wide_product(first_pixel + row, p.out_channels) + channel); };
    auto load_residual = [&](int row) {
      return p.residual && row < rows ? load_whole<kChunk>(p.residual + offset_of(row), kDtype) : RawChunk<kChunk>{};
    };
    const Chunk<kChunk> bias = floats_at(biases);
    RawChunk<kChunk> residual = load_residual(threadIdx.x / kLanes);
#pragma unroll 1
    for (int row = threadIdx.x / kLanes; row < rows; row += kRowsApart) {
      Chunk<kChunk> z = floats_at(sums + row * kSumPitch);
      add(z, bias);
      if (p.residual) add(z, unpack(residual, kDtype)), residual = load_residual(row + kRowsApart);
      store_whole(p.y + offset_of(row), kDtype, pack(p.activate(z), kDtype));
    }
  }
};

// Blocks that share their pixels are neighbours, so the image is read from memory once.
template <Dtype kDtype, int kRows, int kColumns, template <Dtype, int, int> class Multiplier>
__global__ void __launch_bounds__(2 * kRows, kRows == 64      ? 3
                                             : kColumns == 64 ? 3
                                                              : 2)
    multiply_tiles(const __grid_constant__ ImplicitGemm p) {
  using T = GemmTile<kDtype, kRows, kColumns>;
  if constexpr (Multiplier<kDtype, kRows, kColumns>::kExists) {
    __shared__ __align__(16) float biases[kColumns];
    const unsigned band = p.column_tiles.quotient(blockIdx.x);
    const int first_pixel = band * kRows, first_filter = (blockIdx.x - band * p.column_tiles.value) * kColumns;
    const uint32_t stages =
        round_up(static_cast<uint32_t>(__cvta_generic_to_shared(ptx::dynamic_shared_memory())), kSwizzleBytes);
    typename T::Gatherer gatherer(p, first_pixel, first_filter, stages);
    Multiplier<kDtype, kRows, kColumns> multiplier;

    auto request = [&](int step, int stage) {
      if (step < p.steps) gatherer.copy_step(stage);
      ptx::end_copy_batch();
    };
#pragma unroll 1
    for (int step = 0; step < T::kStages - 1; ++step) request(step, step);
    if (threadIdx.x < kColumns)
      biases[threadIdx.x] =
          p.bias.value(p.bias.load_one(min(first_filter + static_cast<int>(threadIdx.x), p.out_channels - 1)));

    // While one stage is multiplied, the one before it is filled again.
#pragma unroll 1
    for (int step = 0, stage = 0, spent = T::kStages - 1; step < p.steps; ++step) {
      ptx::await_copy_batches<T::kStages - 2>();
      multiplier.multiply(shared_at<char>(stages + stage * T::kStageBytes),
                          [&] { request(step + T::kStages - 1, spent); });
      spent = stage, stage = stage + 1 == T::kStages ? 0 : stage + 1;
    }

    __syncthreads();
    multiplier.template store<T::kSumPitch>(shared_at<float>(stages));
    __syncthreads();
    T::finish(p, first_pixel, first_filter, shared_at<float>(stages), biases);
  }
}

template <Dtype kDtype, int kRows, int kColumns, template <Dtype, int, int> class Multiplier>
void enqueue_tiles(ImplicitGemm p, const Launch& launch) {
  using T = GemmTile<kDtype, kRows, kColumns>;
  p.column_tiles = ShortDivisor(ceil_div(p.out_channels, kColumns));
  const Grid grid{dim3(ceil_div(p.pixels, kRows) * p.column_tiles.value), dim3(T::kThreads), T::shared_bytes(p.steps)};
  enqueue<multiply_tiles<kDtype, kRows, kColumns, Multiplier>>(grid, launch, p);
}

template <Dtype kDtype>
void enqueue_implicit_gemm(const ImplicitGemm& p, TileShape tile, const Launch& launch) {
  if (!tile.by_warpgroups) {
    return tile.rows == 128 ? enqueue_tiles<kDtype, 128, 128, WarpMultiplier>(p, launch)
                            : enqueue_tiles<kDtype, 64, 64, WarpMultiplier>(p, launch);
  }
  with_constant<64, 128>(tile.rows, [&](auto rows) {
    with_constant<64, 128>(tile.columns, [&](auto columns) {
      enqueue_tiles<kDtype, decltype(rows)::value, decltype(columns)::value, WarpgroupMultiplier>(p, launch);
    });
  });
}

}  // namespace lightop::gpu
