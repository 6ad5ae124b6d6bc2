#include "gpu/column_sums.cuh"
#include "gpu/launch.cuh"

namespace lightop::gpu {
namespace {

// The partial rows are in L2, so the cost is latency: many short slices keep all their loads in flight.
constexpr int kColumns = 32, kSlices = 8, kLoadsInFlight = 17;

struct Sums {
  ColumnSum items[kMaxColumnSums];
  int count;
};

__global__ void __launch_bounds__(kColumns* kSlices)
    add_partial_rows(const __grid_constant__ Sums sums, int rows, int64_t width) {
  __shared__ float slice_totals[kSlices][kColumns];
  await_prior_kernel();
  const int lane = threadIdx.x % kColumns, slice = threadIdx.x / kColumns;
  const int64_t strips = ceil_div(width, kColumns);
  for (int64_t work = blockIdx.x; work < strips * sums.count; work += gridDim.x) {
    const ColumnSum& sum = sums.items[work / strips];
    const int64_t column = work % strips * kColumns + lane;
    float total = 0;
    for (int first = slice; first < rows && column < width; first += kSlices * kLoadsInFlight) {
      float parts[kLoadsInFlight];
      unrolled<kLoadsInFlight>([&](int i) {
        const int row = first + i * kSlices;
        parts[i] = row < rows ? sum.partials[row * width + column] : 0.f;
      });
      unrolled<kLoadsInFlight>([&](int i) { total += parts[i]; });
    }
    slice_totals[slice][lane] = total;
    __syncthreads();
    if (slice == 0 && column < width) {
      unrolled<kSlices - 1>([&](int i) { total += slice_totals[i + 1][lane]; });
      store_each(sum.output.address(0, column), sum.output.dtype, 1, pack(Chunk<2>{total}, sum.output.dtype));
    }
    __syncthreads();
  }
}

}  // namespace

void finish_column_sums(std::initializer_list<ColumnSum> sums, int rows, int64_t width, const Launch& launch) {
  Sums present{};
  for (const ColumnSum& sum : sums) {
    if (sum) present.items[present.count++] = sum;
  }
  if (present.count == 0) return;
  const int64_t threads = present.count * round_up(width, kColumns) * kSlices;
  enqueue<add_partial_rows>(striding_grid(threads, kColumns * kSlices, launch), launch, present, rows, width);
}

}  // namespace lightop::gpu
