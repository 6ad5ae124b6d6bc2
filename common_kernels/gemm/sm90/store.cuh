// The epilogue of a plain product: its strips go to the result as they are.
#pragma once

#include "gemm/sm90/plan.h"
#include "gpu/ptx.cuh"

namespace lightop::gemm::gpu {

static __device__ __noinline__ void store_at_edge(char* address, ElementSet elements, RawChunk<kChunk> raw) {
  store_some(address, LIGHTOP_FLOAT16, elements, raw);
}

struct Store {
  template <class Strip>
  LIGHTOP_DEVICE void operator()(const Strip& strip) const {
    const MatrixView& result = strip.plan.result;
    const int group = strip.plan.groups.axis == Groups::kDepth ? strip.group : 0;
    char* const corner = result.address(strip.first_row, strip.first_column, group);
    const int columns = min(strip.plan.columns - strip.first_column, int64_t{strip.plan.share.panels * kPanel});
    if (result.dtype == LIGHTOP_FLOAT32) {  // which the consumers store
      if (strip.plan.accumulates && result.column_stride == 1 && strip.lane < strip.rows) {
        for (int at = 0; at < columns; at += 32) ptx::prefetch(corner + 4 * (strip.lane * result.row_stride + at));
      }
      strip.await();
    } else if (result.column_stride == 1) {
      copy(strip, corner + 16 * strip.lane, 2 * result.row_stride, strip.rows,
           elements_within<kChunk>(strip.lane * kChunk, columns),
           [&](int row) { return strip.staged(row, strip.lane); });
    } else {
      const int column = strip.lane / 4, row = strip.lane % 4 * kChunk;
      copy(strip, corner + 2 * (column * result.column_stride + row), 2 * kChunk * result.column_stride,
           ceil_div(columns - column, kChunk), elements_within<kChunk>(row, strip.rows),
           [&](int chunk) { return strip.staged_down(chunk); });
    }
  }

 private:
  // A lane stores the first `count` of the 32 chunks that it reads.
  template <class Strip, class Read>
  LIGHTOP_DEVICE static void copy(const Strip& strip, char* target, int64_t stride, int count, ElementSet elements,
                                  Read read) {
    constexpr int kAtOnce = 8;
    const bool is_whole = elements == kAllElements<kChunk> && is_aligned(target, 16) && stride % 16 == 0;
    const bool has_edge = in_any_lane(elements && !is_whole);
    if (!elements) count = 0;
    strip.await();
    if (has_edge) {
#pragma unroll 1
      for (int i = 0; i < kStripRows; ++i) {
        const RawChunk<kChunk> raw = read(i);
        if (i < count) store_at_edge(target + i * stride, elements, raw);
        __syncwarp();
      }
      return;
    }
#pragma unroll 1
    for (int first = 0; first < kStripRows; first += kAtOnce) {
      RawChunk<kChunk> raws[kAtOnce];
      unrolled<kAtOnce>([&](int i) { raws[i] = read(first + i); });
      unrolled<kAtOnce>([&](int i) {
        strip.template store<Reuse::kSoon>(target + (first + i) * stride, first + i < count, elements, raws[i]);
      });
    }
  }
};

}  // namespace lightop::gemm::gpu
