// The GEMM that takes any product, on any card, without tensor cores. A block computes one strip at a time, a column
// for each thread, and its first warp then runs the epilogue.
#pragma once

#include "gemm/gpu/gemm.cuh"

namespace lightop::gemm::gpu {

static __device__ __noinline__ RawChunk<kChunk> load_anywhere(const char* address, Dtype dtype, ElementSet elements) {
  return load_some<kChunk>(address, dtype, elements);
}

static __device__ __noinline__ void store_anywhere(char* address, Dtype dtype, ElementSet elements,
                                                   RawChunk<kChunk> raw) {
  store_some(address, dtype, elements, raw);
}

// gemm/gpu/strip.cuh has its contract. In a warp of 64 lanes, the second 32 repeat the first.
struct BaselineStrip : StripPlace {
  static constexpr bool kIsFast = false;

  LIGHTOP_DEVICE Dtype dtype() const { return operand_dtype; }
  LIGHTOP_DEVICE void await() const {}
  LIGHTOP_DEVICE RawChunk<kChunk> staged(int row, int chunk) const {
    return pack(load_floats<kChunk>(sums + row * kStripColumns + chunk * kChunk), dtype());
  }
  LIGHTOP_DEVICE RawChunk<kChunk> load(const char* address, bool exists, ElementSet elements) const {
    return load_anywhere(address, dtype(), exists ? elements : 0);
  }
  template <Reuse>
  LIGHTOP_DEVICE void store(char* address, bool exists, ElementSet elements, const RawChunk<kChunk>& raw) const {
    store_anywhere(address, dtype(), exists ? elements : 0, raw);
  }

  const float* sums;
  Dtype operand_dtype;
};

class Baseline {
 public:
  static constexpr int kThreads = kStripColumns, kDepth = 16;
  using Sums = float[kStripRows];

  struct Shared {
    alignas(16) float a[kDepth][kStripRows];
    alignas(16) float b_or_sums[kStripRows * kStripColumns];
  };

  LIGHTOP_HOST_DEVICE static int64_t tasks(const Product& p) { return Tiling(p, kStripRows, kStripColumns).count(); }
  LIGHTOP_DEVICE static StripPlace place_of(const Product& p, int64_t task) {
    return {Tiling(p, kStripRows, kStripColumns)[task], lane_id() % kStripChunks};
  }

  // The row of B or of its pair that a column of the strip comes from.
  LIGHTOP_DEVICE static bool is_of_pair(const Product& p, int column) {
    return p.paired_b && column >= kStripColumns / 2;
  }
  LIGHTOP_DEVICE static int64_t b_row(const Product& p, const StripPlace& place, int column) {
    return p.paired_b ? place.first_column / 2 + column % (kStripColumns / 2) : place.first_column + column;
  }

  LIGHTOP_DEVICE static void multiply(const Product& p, const StripPlace& place, Shared& shared, Sums& sums) {
    const Groups& groups = p.groups;
    const int b_group = groups.axis == Groups::kRows ? place.group : 0;
    const int64_t own = b_row(p, place, threadIdx.x);
    const MatrixView& bias = is_of_pair(p, threadIdx.x) ? p.paired_bias : p.bias;
    const float first_value = bias && own < p.columns() ? element(bias, 0, own, b_group) : 0;
    unrolled<kStripRows>([&](int row) { sums[row] = first_value; });
#pragma unroll 1
    for (const Term& term : p.terms) {
      const bool is_run = groups.axis == Groups::kDepth;
      const int64_t end = !term.a ? 0 : is_run ? groups.starts[place.group + 1] : term.b.columns;
#pragma unroll 1
      for (int64_t depth = is_run ? groups.starts[place.group] : 0; depth < end; depth += kDepth) {
        __syncthreads();
        load_step(p, term, place, depth, end, shared);
        __syncthreads();
        // A step is summed apart, so that the error grows slowly with the depth.
        Sums step = {};
#pragma unroll 1
        for (int k = 0; k < kDepth; ++k) {
          const float b = shared.b_or_sums[k * kPitch + threadIdx.x];
          unrolled<kStripRows>([&](int row) { step[row] += shared.a[k][row] * b; });
        }
        unrolled<kStripRows>([&](int row) { sums[row] += step[row]; });
      }
    }
  }

 private:
  static constexpr int kPitch = kStripColumns + 1;

  LIGHTOP_DEVICE static void load_step(const Product& p, const Term& term, const StripPlace& place, int64_t depth,
                                       int64_t end, Shared& shared) {
    const Groups& groups = p.groups;
#pragma unroll 1
    for (int i = threadIdx.x; i < kDepth * kStripRows; i += kThreads) {
      const int row = i / kDepth, k = i % kDepth;
      float value = 0;
      if (row < place.rows && depth + k < end) {
        int64_t m = place.first_row + row, at = depth + k;
        if (groups.gathers && groups.axis == Groups::kRows) m = groups.sources[m];
        if (groups.gathers && groups.axis == Groups::kDepth) at = groups.sources[at];
        value = element(term.a, m, at, 0);
      }
      shared.a[k][row] = value;
    }
    // Neighbouring threads read along whichever axis is dense.
    const bool along_depth = term.b.column_stride == 1;
#pragma unroll 4
    for (int i = threadIdx.x; i < kDepth * kStripColumns; i += kThreads) {
      const int column = along_depth ? i / kDepth : i % kStripColumns, k = along_depth ? i % kDepth : i / kStripColumns;
      const int64_t n = b_row(p, place, column);
      const MatrixView& b = is_of_pair(p, column) ? p.paired_b : term.b;
      const int group = groups.axis == Groups::kRows ? place.group : 0;
      shared.b_or_sums[k * kPitch + column] = n < p.columns() && depth + k < end ? element(b, n, depth + k, group) : 0;
    }
  }
};

template <class Epilogue>
__global__ void __launch_bounds__(Baseline::kThreads)
    multiply_strips(const __grid_constant__ Product p, Dtype dtype, const __grid_constant__ Epilogue epilogue) {
  __shared__ Baseline::Shared shared;
  for_each_block_task(Baseline::tasks(p), [&](int64_t task) {
    const StripPlace place = Baseline::place_of(p, task);
    if (place.rows == 0) return;
    Baseline::Sums sums;
    Baseline::multiply(p, place, shared, sums);
    __syncthreads();
    unrolled<kStripRows>([&](int row) { shared.b_or_sums[row * kStripColumns + threadIdx.x] = sums[row]; });
    __syncthreads();
    if (threadIdx.x < kWarpSize) epilogue(BaselineStrip{place, shared.b_or_sums, dtype});
  });
}

template <class Epilogue>
void Gemm::multiply(const Product& product, const Epilogue& epilogue) {
#ifdef __CUDACC__
  if (epilogue.moves_whole_chunks() && uses_warpgroups(product)) return enqueue_by_warpgroups(product, epilogue);
#endif
  finish_row_sums();
  if (product.rows() == 0 || product.columns() == 0 || product.groups.count == 0) return;
  enqueue<multiply_strips<Epilogue>>(task_grid(Baseline::tasks(product), Baseline::kThreads), launch_, product, dtype_,
                                     epilogue);
}

}  // namespace lightop::gemm::gpu
