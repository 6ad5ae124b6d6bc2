// Scales the columns of matrices to unit length on the GPU. With n = x * rstd,
//   grad_x = rstd * (grad_y - n * sum(grad_y * n)).
//
// A lane has a chunk of columns, so loads are coalesced and nothing is transposed. A block's warps share out the rows,
// join their sums in shared memory, and sweep again from cache. Backward measures the lengths again in its first sweep.
#include "generated/unit_columns_args.h"
#include "generated/unit_columns_backward_args.h"
#include "gpu/chunk_build.cuh"
#include "gpu/launch.cuh"
#include "row_norm/problem.h"
#include "runtime/divisor.h"

namespace lightop::row_norm::gpu {

using namespace lightop::gpu;

namespace {

constexpr int kWarps = 8;

struct UnitColumns {
  Matrix x, grad_y, result;
  int64_t height, chunks;  // the latter of all the matrices
  Divisor row_chunks;
  Scaling scaling;
  float eps;
};

template <class Build, bool kIsBackward>
__global__ void __launch_bounds__(kWarps* kWarpSize) scale_columns(const __grid_constant__ UnitColumns p) {
  constexpr int kSize = Build::kSize;
  using Values = Chunk<kSize>;
  __shared__ float partials[1 + kIsBackward][kSize][kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  for_each_block_task(ceil_div(p.chunks, int64_t{kWarpSize}), [&](int64_t task) {
    const int64_t chunk = task * kWarpSize + lane;
    const Divisor::Result at = p.row_chunks.divide(chunk);
    const int64_t first = at.quotient * p.height + warp, end = chunk < p.chunks ? first - warp + p.height : 0;
    auto offset = [&](const Matrix& matrix, int64_t row) {
      return row * Build::spacing(matrix) + at.remainder * kSize;
    };
    auto load = [&](const Matrix& matrix, int64_t row) {
      return Build::unpack(matrix, Build::load(matrix, offset(matrix, row)));
    };

    Values sums[1 + kIsBackward] = {};  // of x * x, and of x * grad_y
#pragma unroll 4
    for (int64_t row = first; row < end; row += kWarps) {
      const Values x = load(p.x, row), grad_y = kIsBackward ? load(p.grad_y, row) : x;
      unrolled<kSize>([&](int i) {
        sums[0][i] += x[i] * x[i];
        if constexpr (kIsBackward) sums[1][i] += x[i] * grad_y[i];
      });
    }
    unrolled<1 + kIsBackward>([&](int j) { unrolled<kSize>([&](int i) { partials[j][i][warp][lane] = sums[j][i]; }); });
    __syncthreads();
    Values rstd, projection;
    unrolled<kSize>([&](int i) {
      float totals[1 + kIsBackward] = {};
      unrolled<1 + kIsBackward>([&](int j) { unrolled<kWarps>([&](int w) { totals[j] += partials[j][i][w][lane]; }); });
      rstd[i] = rsqrtf(p.scaling.clamped(totals[0] + p.eps));
      projection[i] = p.scaling.projection(totals[kIsBackward] * rstd[i], rstd[i]);
    });
    __syncthreads();

#pragma unroll 4
    for (int64_t row = first; row < end; row += kWarps) {
      Values values = load(p.x, row);
      multiply(values, rstd);
      if constexpr (kIsBackward) {
        const Values grad_y = load(p.grad_y, row);
        unrolled<kSize>([&](int i) { values[i] = (grad_y[i] - values[i] * projection[i]) * rstd[i]; });
      }
      Build::store(p.result, offset(p.result, row), values);
    }
  });
}

template <bool kIsBackward, class Args>
void run(const Args& args, const Tensor& incoming, const Tensor& result, Launch& launch) {
  if (!result || result.elements() == 0) return;
  const AsMatrix x(args.x, launch), grad_y(incoming, launch);
  if (launch.sizing()) return;
  x.prepare(launch), grad_y.prepare(launch);
  const int size = widest_chunk(result.width(), {x.matrix(), grad_y.matrix(), dense_matrix(result)});
  const int64_t height = result.size(-2), row_chunks = result.width() / size;
  const UnitColumns p{x.matrix(),
                      grad_y.matrix(),
                      dense_matrix(result),
                      height,
                      result.rows() / height * row_chunks,
                      Divisor(row_chunks),
                      Scaling(args, 1),
                      args.eps};
  with_chunk_build(size, p.x.dtype, [&](auto build) {
    enqueue<scale_columns<decltype(build), kIsBackward>>(task_grid(ceil_div(p.chunks, kWarpSize), kWarps * kWarpSize),
                                                         launch, p);
  });
}

}  // namespace

void unit_columns(const UnitColumnsArgs& args, Launch& launch) { run<false>(args, {}, args.y, launch); }

void unit_columns_backward(const UnitColumnsBackwardArgs& args, Launch& launch) {
  run<true>(args, args.grad_y, args.grad_x, launch);
}

}  // namespace lightop::row_norm::gpu
