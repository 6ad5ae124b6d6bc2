#include "gpu/column_sums.cuh"
#include "gpu/launch.cuh"

namespace lightop::gpu {
namespace {

// The partial rows are in L2, so the cost is latency: many short slices keep all their loads in flight.
// A block takes one strip of columns, which is 128 bytes wide unless the rows are too few for so many slices.
constexpr int kThreads = 256, kLoadsInFlight = 5, kMostSlices = 32, kFewestSlices = 4;

struct Sums {
  ColumnSum items[kMaxColumnSums];
};

template <class Int, int kSlices>
__global__ void __launch_bounds__(kThreads)
    add_partial_rows(const __grid_constant__ Sums sums, Int rows, int64_t width) {
  constexpr int kQuads = kThreads / kSlices, kColumns = 4 * kQuads;
  __shared__ __align__(16) float slice_totals[kSlices][kColumns];
  const ColumnSum& sum = sums.items[blockIdx.y];
  const int quad = threadIdx.x % kQuads, slice = threadIdx.x / kQuads;
  const int64_t pitch = ColumnSum::pitch(width);
  for (int64_t strip = int64_t{blockIdx.x} * kColumns; strip < width; strip += int64_t{gridDim.x} * kColumns) {
    const int64_t column = strip + 4 * quad;
    const ElementSet elements = elements_within<4>(column, width);
    Chunk<4> total{};
#pragma unroll 1
    for (Int first = slice; first < rows && column < width; first += kSlices * kLoadsInFlight) {
      RawChunk<4> parts[kLoadsInFlight] = {};
      auto load_parts = [&](auto load) {
        unrolled<kLoadsInFlight>([&](int i) {
          const Int row = first + i * kSlices;
          if (row < rows) parts[i] = load(reinterpret_cast<const char*>(sum.partials + row * pitch + column));
        });
      };
      if (elements == kAllElements<4>) {
        load_parts([](const char* address) { return load_whole<4>(address, LIGHTOP_FLOAT32); });
      } else {  // nothing has written the padding
        load_parts([&](const char* address) { return load_each<4>(address, LIGHTOP_FLOAT32, elements, 1); });
      }
      unrolled<kLoadsInFlight>([&](int i) { add(total, unpack(parts[i], LIGHTOP_FLOAT32)); });
    }
    reinterpret_cast<float4*>(slice_totals[slice])[quad] = {total[0], total[1], total[2], total[3]};
    __syncthreads();
    if (threadIdx.x < kColumns && strip + threadIdx.x < width) {
      Chunk<2> result{};
      unrolled<kSlices>([&](int i) { result[0] += slice_totals[i][threadIdx.x]; });
      store_each(sum.output.address(0, strip + threadIdx.x), sum.output.dtype, 1, pack(result, sum.output.dtype));
    }
    __syncthreads();
  }
}

}  // namespace

void finish_column_sums(std::initializer_list<ColumnSum> sums, int64_t rows, int64_t width, const Launch& launch) {
  Sums present{};
  int count = 0;
  for (const ColumnSum& sum : sums) {
    if (sum) present.items[count++] = sum;
  }
  if (count == 0) return;
  const int slices = rows <= kFewestSlices * kLoadsInFlight ? kFewestSlices : kMostSlices;
  Grid grid = striding_grid(ceil_div(width, 4) * slices, kThreads, launch);
  grid.blocks.y = count;
  if (rows > INT32_MAX / 2) return enqueue<add_partial_rows<int64_t, kMostSlices>>(grid, launch, present, rows, width);
  with_constant<kFewestSlices, kMostSlices>(slices, [&](auto each) {
    enqueue<add_partial_rows<int, decltype(each)::value>>(grid, launch, present, static_cast<int>(rows), width);
  });
}

}  // namespace lightop::gpu
