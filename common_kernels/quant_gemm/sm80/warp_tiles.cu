// The product with mma.sync, for sm_80 to sm_89 and for operands that Hopper's copy engine cannot take.
//
// A block takes one tile. Its threads fill each stage with asynchronous copies, a few stages ahead of the
// multiplications, so that decoding keeps enough weights in flight.
#include "gpu/shared_memory.cuh"
#include "quant_gemm/gpu/runs.cuh"
#include "quant_gemm/sm80/epilogue.cuh"
#include "quant_gemm/sm80/nibbles.cuh"
#include "quant_gemm/sm80/tactics.h"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kChunkBytes = 16, kRowChunks = kTileRowBytes / kChunkBytes;

LIGHTOP_DEVICE int swizzled(int row, int chunk) { return row * kTileRowBytes + (chunk ^ row % 8) * kChunkBytes; }

__device__ __noinline__ void copy_slowly(uint32_t target, const char* source, int count) {
  store_words<4>(shared_at<char>(target), load_byte_run(source, count).words);
}

// sm_80 has no FP8 product. Moved into a float16, the FP8 at the top of each half stands for its value over this.
constexpr float kFp8AsFloat16 = 256;
LIGHTOP_DEVICE uint32_t odd_fp8s(uint32_t word) { return (word & 0x80008000) | (word >> 1 & 0x3F803F80); }
LIGHTOP_DEVICE uint32_t even_fp8s(uint32_t word) { return odd_fp8s(word << 8); }

template <Dtype kDtype, class Sum>
LIGHTOP_DEVICE void multiply_add(Sum* sums, uint4 a, uint2 b) {
  if constexpr (kDtype == LIGHTOP_FLOAT8_E4M3FN) {
    ptx::multiply_add<LIGHTOP_FLOAT16>(sums, {even_fp8s(a.x), even_fp8s(a.y), even_fp8s(a.z), even_fp8s(a.w)},
                                       {even_fp8s(b.x), even_fp8s(b.y)});
    ptx::multiply_add<LIGHTOP_FLOAT16>(sums, {odd_fp8s(a.x), odd_fp8s(a.y), odd_fp8s(a.z), odd_fp8s(a.w)},
                                       {odd_fp8s(b.x), odd_fp8s(b.y)});
  } else {
    ptx::multiply_add<kDtype>(sums, a, b);
  }
}

template <Form kForm, int kRows>
struct WarpTile {
  using S = Stage<kForm, kRows>;
  static constexpr int kStages = kRows == 16 ? 5 : 3, kSums = kRows / 2;

  // Rows past the last repeat it, and bytes past a row's end are zeros.
  template <int kCount>
  LIGHTOP_DEVICE static void copy_plane(const ByteRows& source, int first_row, int rows, int first_byte, int row_bytes,
                                        uint32_t plane) {
    const int chunk = threadIdx.x % kRowChunks, byte = first_byte + chunk * kChunkBytes;
#pragma unroll
    for (int row = threadIdx.x / kRowChunks; row < kCount; row += kMultiplyingThreads / kRowChunks) {
      const char* address = source.data + (first_row + min(row, rows - 1)) * source.pitch + byte;
      if (byte + kChunkBytes <= row_bytes && is_aligned(address, kChunkBytes)) {
        ptx::copy_async<kChunkBytes>(plane + swizzled(row, chunk), address, kChunkBytes);
      } else {
        copy_slowly(plane + swizzled(row, chunk), address, row_bytes - byte);
      }
    }
  }

  // Each warp copies its own slab.
  LIGHTOP_DEVICE static void copy_slab(const char* source, int bytes, uint32_t target) {
    for (int byte = lane_id() * kChunkBytes; byte < bytes; byte += kWarpSize * kChunkBytes) {
      ptx::copy_async<kChunkBytes>(target + byte, source + byte, kChunkBytes);
    }
  }

  LIGHTOP_DEVICE static void fill(const Product& p, const Tile& tile, int warp, int step, uint32_t stage) {
    unrolled<row_planes(kForm)>([&](int plane) {
      copy_plane<kRows>(p.rows, tile.first_row, tile.rows, (step * row_planes(kForm) + plane) * kTileRowBytes,
                        p.row_bytes, stage + plane * S::kPlaneBytes);
    });
    const int channels = p.channels - tile.first_channel;
    [[maybe_unused]] const int slab = p.weight_row(tile) / kSlabChannels + min(warp, (channels - 1) / kSlabChannels);
    if constexpr (!has_nibbles(kForm)) {
      copy_plane<kTileChannels>(p.weights, p.weight_row(tile), channels, step * kTileRowBytes, p.row_bytes,
                                stage + S::kWeights);
    } else {
      copy_slab(p.weights.data + slab * p.weights.pitch + int64_t{p.weight_step(step)} * S::kSlabBytes, S::kSlabBytes,
                stage + S::kWeights + warp * S::kSlabBytes);
    }
    if constexpr (has_records(kForm)) {
      copy_slab(p.records.data + slab * p.records.pitch + p.record_offset(step), p.step_record_bytes(),
                stage + S::kRecords + warp * p.step_record_bytes());
    }
  }

  // One slice of 16 rows: its two halves of the first 8, and then of the rest.
  LIGHTOP_DEVICE static uint4 load_slice(uint32_t first_row, int slice) {
    constexpr int kPlaneSlices = kTileRowBytes / kSliceBytes;
    const int row = lane_id() / 16 * 8 + lane_id() % 8, chunk = slice % kPlaneSlices * 2 + lane_id() / 8 % 2;
    return ptx::load_matrices(first_row + slice / kPlaneSlices * S::kPlaneBytes + swizzled(row, chunk));
  }

  LIGHTOP_DEVICE static void multiply_slice(uint4 weights, uint32_t stage, int slice, Sum<kForm>* sums) {
    unrolled<kRows / 16>([&](int i) {
      const uint4 rows = load_slice(stage + 16 * i * kTileRowBytes, slice);
      multiply_add<row_dtype(kForm)>(sums + 8 * i, weights, {rows.x, rows.y});
      multiply_add<row_dtype(kForm)>(sums + 8 * i + 4, weights, {rows.z, rows.w});
    });
  }

  LIGHTOP_DEVICE static void multiply_bytes(uint32_t stage, int warp, Sum<kForm>* sums) {
    unrolled<S::kSlices>([&](int slice) {
      const uint4 weights = load_slice(stage + S::kWeights + warp * S::kSlabBytes, slice);
      multiply_slice({weights.x, weights.z, weights.y, weights.w}, stage, slice, sums);
    });
  }

  LIGHTOP_DEVICE static void multiply_nibbles(const Product& p, const Nibbles<kForm, kRows>& nibbles, uint32_t stage,
                                              Sum<kForm> (&sums)[kSums], float* totals) {
    const auto step = nibbles.load_step(shared_at<char>(stage));
    auto group = nibbles.load_group(shared_at<char>(stage), 0);
    unrolled<S::kSlices>([&](int slice) {
      multiply_slice(nibbles.operand(step, group, slice), stage, slice, sums);
      const int progress = (slice + 1) * p.step_groups;
      if (!scales_groups(kForm) || (slice + 1) % row_planes(kForm) != 0 || progress % S::kSlices != 0) return;
      nibbles.add_scaled(group, sums, totals);
      unrolled<kSums>([&](int i) { sums[i] = 0; });
      if (slice + 1 < S::kSlices) group = nibbles.load_group(shared_at<char>(stage), progress / S::kSlices);
    });
  }
};

template <Form kForm, int kRows>
__global__ void __launch_bounds__(kMultiplyingThreads, 2) multiply_by_warps(const __grid_constant__ Product p) {
  using T = WarpTile<kForm, kRows>;
  const Panel panel = p.panel_of(blockIdx.x, kRows);
  if (panel.rows == 0) return;
  const Tile tile = p.tile_of(panel, blockIdx.x, kRows);
  const int warp = threadIdx.x / kWarpSize;
  const uint32_t stages = pinned_address(ptx::dynamic_shared_memory()), stage_bytes = T::S::bytes(p);
  auto request = [&](int step, int stage) {
    if (step < p.steps) T::fill(p, tile, warp, step, stages + stage * stage_bytes);
    ptx::end_copy_batch();
  };
#pragma unroll 1
  for (int step = 0; step < T::kStages - 1; ++step) request(step, step);
  const Epilogue<kRows> epilogue(p, tile, warp);
  const std::conditional_t<has_nibbles(kForm), Nibbles<kForm, kRows>, Records<kForm, kRows>> reader(p, warp);

  // While one stage is multiplied, the one before it is filled again.
  Sum<kForm> sums[T::kSums] = {};
  float totals[T::kSums] = {};
#pragma unroll 1
  for (int step = 0, stage = 0, spent = T::kStages - 1; step < p.steps; ++step) {
    ptx::await_copy_batches<T::kStages - 2>();
    __syncthreads();
    request(step + T::kStages - 1, spent);
    if constexpr (kForm == Form::kFp8) {
      T::multiply_bytes(stages + stage * stage_bytes, warp, sums);
      unrolled<T::kSums>([&](int i) { sums[i] *= kFp8AsFloat16 * kFp8AsFloat16; });
      reader.add_scaled(reader.load_group(shared_at<char>(stages + stage * stage_bytes), 0), sums, totals);
      unrolled<T::kSums>([&](int i) { sums[i] = 0; });
    } else if constexpr (!has_nibbles(kForm)) {
      T::multiply_bytes(stages + stage * stage_bytes, warp, sums);
      if (kRows == kFewestBandRows && (step + 1) % (kMostExactDepth / kStepDepth) == 0) {
        unrolled<T::kSums>([&](int i) { totals[i] += as_float(sums[i]), sums[i] = 0; });
      }
    } else {
      T::multiply_nibbles(p, reader, stages + stage * stage_bytes, sums, totals);
    }
    spent = stage, stage = stage + 1 == T::kStages ? 0 : stage + 1;
  }
  if (!scales_groups(kForm)) unrolled<T::kSums>([&](int i) { totals[i] += as_float(sums[i]); });

  __syncthreads();
  epilogue.finish(totals, shared_at<typename Epilogue<kRows>::Memory>(stages));
}

template <Form kForm, int kRows>
void enqueue_tiles(const Product& p, const Launch& launch) {
  if constexpr (has_kernel(kForm, {kRows, false})) {
    using T = WarpTile<kForm, kRows>;
    const Grid grid{dim3(p.bands * p.columns()), dim3(kMultiplyingThreads), T::kStages * T::S::bytes(p)};
    enqueue<multiply_by_warps<kForm, kRows>>(grid, launch, p);
  }
}

}  // namespace

void enqueue_warp_tiles(const Product& p, int rows, const Launch& launch) {
  with_form(p.form, [&](auto form) {
    with_constant<16, 64, 128>(
        rows, [&](auto count) { enqueue_tiles<decltype(form)::value, decltype(count)::value>(p, launch); });
  });
}

}  // namespace lightop::quant_gemm::gpu
