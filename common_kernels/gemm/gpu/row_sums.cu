// A block takes 64 columns of a run. Its threads sum every 32nd row, and then add their sums in order.
#include "gemm/gpu/row_sums.cuh"

#include "gemm/gpu/strip.cuh"
#include "gpu/launch.cuh"
#include "gpu/matrix.cuh"

namespace lightop::gemm::gpu {
namespace {

constexpr int kThreads = 256, kChunksAcross = 8, kColumns = kChunksAcross * kChunk, kSlices = kThreads / kChunksAcross;
constexpr int kLoadsInFlight = 8;

struct RowSums {
  RowSum items[kMostRowSums];
};

LIGHTOP_HOST_DEVICE int64_t tasks_of(const RowSum& sum) {
  return sum.result.rows * ceil_div(sum.result.columns, kColumns);
}

template <Dtype kDtype>
LIGHTOP_DEVICE Chunk<kChunk> sum_slice(const RowSum& sum, int64_t begin, int64_t end, int64_t column) {
  const ElementSet elements = elements_within<kChunk>(column, sum.source.columns);
  Chunk<kChunk> total{};
#pragma unroll 1
  for (int64_t first = begin; first < end && elements; first += kSlices * kLoadsInFlight) {
    const char* addresses[kLoadsInFlight];
    float weights[kLoadsInFlight];
    bool are_whole = true;
    unrolled<kLoadsInFlight>([&](int i) {
      const int64_t at = min(first + i * kSlices, end - 1);
      addresses[i] = sum.source.address(sum.groups.gathers ? sum.groups.sources[at] : at, column);
      weights[i] = sum.weights ? sum.weights[at] : 1;
      are_whole &= moves_whole<kChunk>(addresses[i], kDtype, elements, sum.source.column_stride);
    });
    RawChunk<kChunk> raws[kLoadsInFlight];
    if (are_whole) {
      unrolled<kLoadsInFlight>([&](int i) { raws[i] = load_whole<kChunk>(addresses[i], kDtype); });
    } else {
      unrolled<kLoadsInFlight>([&](int i) {
        raws[i] = load_each_out_of_line<kChunk>(addresses[i], kDtype, elements, sum.source.column_stride);
      });
    }
    Chunk<kChunk> part{};
    unrolled<kLoadsInFlight>([&](int i) {
      const Chunk<kChunk> row = unpack(raws[i], kDtype);
      if (first + i * kSlices < end) unrolled<kChunk>([&](int j) { part[j] += row[j] * weights[i]; });
    });
    add(total, part);
  }
  return total;
}

__global__ void __launch_bounds__(kThreads) sum_rows(const __grid_constant__ RowSums sums) {
  __shared__ float slices[kSlices][kColumns + 1];
  const RowSum& sum = sums.items[blockIdx.y];
  const int slice = threadIdx.x / kChunksAcross, own = threadIdx.x % kChunksAcross * kChunk;
  const int64_t across = ceil_div(sum.result.columns, kColumns);
  for_each_block_task(tasks_of(sum), [&](int64_t task) {
    const int64_t run = task / across, first_column = task % across * kColumns, column = first_column + own;
    const int64_t begin = (sum.groups.axis ? sum.groups.starts[run] : run * sum.run_rows) + slice;
    const int64_t end = sum.groups.axis ? sum.groups.starts[run + 1] : min((run + 1) * sum.run_rows, sum.source.rows);
    const Chunk<kChunk> total =
        sum.source.dtype == LIGHTOP_FLOAT32   ? sum_slice<LIGHTOP_FLOAT32>(sum, begin, end, column)
        : sum.source.dtype == LIGHTOP_FLOAT16 ? sum_slice<LIGHTOP_FLOAT16>(sum, begin, end, column)
                                              : sum_slice<LIGHTOP_BFLOAT16>(sum, begin, end, column);
    __syncthreads();
    unrolled<kChunk>([&](int i) { slices[slice][own + i] = total[i]; });
    __syncthreads();
    if (threadIdx.x >= kColumns || first_column + threadIdx.x >= sum.result.columns) return;
    Chunk<1> result{};
    unrolled<kSlices>([&](int i) { result[0] += slices[i][threadIdx.x]; });
    store_whole(sum.result.address(run, first_column + threadIdx.x), sum.result.dtype, pack(result, sum.result.dtype));
  });
}

}  // namespace

MatrixView partial_sums(const Tensor& gradient, int64_t rows, Launch& launch) {
  if (!gradient) return {};
  const int64_t pitch = round_up(gradient.width(), kChunk);
  return {launch.take<char>(rows, pitch, sizeof(float)), LIGHTOP_FLOAT32, rows, gradient.width(), pitch};
}

void enqueue_row_sums(const RowSum* sums, int count, const Launch& launch) {
  RowSums present{};
  int64_t tasks = 0;
  for (int i = 0; i < count; ++i) tasks = std::max(tasks, tasks_of(present.items[i] = sums[i]));
  if (tasks == 0) return;
  Grid grid = task_grid(tasks, kThreads);
  grid.blocks.y = count;
  enqueue<sum_rows>(grid, launch, present);
}

}  // namespace lightop::gemm::gpu
