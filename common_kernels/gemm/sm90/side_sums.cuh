// Sums of rows, which the epilogue's warps take while they wait for their first tile. That spares a launch for each.
#pragma once

#include "gemm/gpu/gemm.cuh"

namespace lightop::gemm::gpu {

// A task is 128 bytes across a run of rows, of which each eight lanes take every fourth.
template <Dtype kDtype>
LIGHTOP_DEVICE void take_side_sum(const RowSum& sum, int warp, int warps) {
  constexpr int kSize = 16 / float_bytes(kDtype), kAcross = 8, kSlices = kWarpSize / kAcross, kLoadsInFlight = 16;
  const int across = ceil_div(sum.source.columns, kAcross * kSize);
#pragma unroll 1
  for (int task = warp; task < sum.result.rows * across; task += warps) {
    const int run = task / across, column = (task % across * kAcross + lane_id() % kAcross) * kSize,
              slice = lane_id() / kAcross;
    const int rows = min(sum.run_rows, sum.source.rows - run * sum.run_rows),
              own_rows = column < sum.source.columns ? rows - slice : 0;
    const int64_t stride = kSlices * sum.source.row_stride * float_bytes(kDtype);
    const char* source = sum.source.address(run * sum.run_rows + slice, column);
    Chunk<kSize> total{};
#pragma unroll 1
    for (int first = 0; first < rows; first += kSlices * kLoadsInFlight) {
      RawChunk<kSize> raws[kLoadsInFlight] = {};
      unrolled<kLoadsInFlight>([&](int i) {
        if (first + i * kSlices < own_rows) raws[i] = load_whole<kSize>(source, kDtype);
        source += stride;
      });
      Chunk<kSize> part{};
      unrolled<kLoadsInFlight>([&](int i) { add(part, unpack(raws[i], kDtype)); });
      add(total, part);
    }
    unrolled<kSize>([&](int i) {
      for (int distance = kAcross; distance < kWarpSize; distance *= 2)
        total[i] += __shfl_xor_sync(kWholeWarp, total[i], distance);
    });
    if (slice == 0 && column < sum.source.columns) {
      store_each(sum.result.address(run, column), sum.result.dtype, kAllElements<kSize>, pack(total, sum.result.dtype));
    }
    __syncwarp();
  }
}

template <Dtype kDtype>
LIGHTOP_DEVICE void take_side_sums(const LaunchExtras& extras, int warp, int warps) {
#pragma unroll 1
  for (int i = 0; i < extras.side_sum_count; ++i) {
    const RowSum& sum = extras.side_sums[i];
    const int own = (warp + i * warps / extras.side_sum_count) % warps;  // small ones fall to different warps
    sum.source.dtype == kDtype ? take_side_sum<kDtype>(sum, own, warps)
                               : take_side_sum<LIGHTOP_FLOAT32>(sum, own, warps);
  }
}

}  // namespace lightop::gemm::gpu
