// A few lanes make each element of a product: more of them, the longer its sum.
#include "gpu/launch.cuh"
#include "lora/gpu/baseline.cuh"

namespace lightop::lora::gpu {

using namespace lightop::gpu;

namespace {

constexpr int kThreads = 256, kFewestTermsInLane = 64;

LIGHTOP_DEVICE float element(const Strided& matrix, int64_t row, int64_t column) {
  return unpack(load_whole<1>(matrix.address(row, column), matrix.dtype), matrix.dtype)[0];
}

__global__ void __launch_bounds__(kThreads) multiply_plainly(const __grid_constant__ PlainProduct p, int lanes,
                                                             const __grid_constant__ Mask mask, Masked masked) {
  auto multiplier = [&, seed = mask.dropout.seed()](Masked part, int64_t row, int64_t column) {
    return mask && part == masked ? mask.dropout.multiplier(mask.first_element(row) + column, seed) : 1.f;
  };
  const int64_t elements = p.rows * p.columns, block_elements = kThreads / lanes;
  for_each_block_task(ceil_div(elements, block_elements), [&](int64_t task) {
    const int64_t index = task * block_elements + threadIdx.x / lanes, row = index / p.columns;
    const int64_t column = index - row * p.columns;
    float sum = 0;
    for (int64_t k = threadIdx.x % lanes; index < elements && k < p.depth; k += lanes) {
      const float kept = multiplier(Masked::kLeft, row, k) * multiplier(Masked::kTransposedRight, k, column);
      sum += element(p.left, row, k) * element(p.right, column, k) * kept;
    }
    sum_over_lanes(lanes, sum);
    if (index >= elements || threadIdx.x % lanes != 0) return;
    sum *= multiplier(Masked::kResult, row, column);
    const Chunk<1> result{sum * p.scale + (p.addend ? element(p.addend, row, column) : 0)};
    store_whole(p.result.address(row, column), p.result.dtype, pack(result, p.result.dtype));
  });
}

}  // namespace

void enqueue_plain_product(const PlainProduct& product, const Launch& launch, const Mask& mask, Masked masked) {
  if (!product.result || product.rows == 0 || product.columns == 0) return;
  const int lanes = next_power_of_two(std::min<int64_t>(product.depth / kFewestTermsInLane, kWarpSize));
  const int64_t tasks = ceil_div(product.rows * product.columns, kThreads / lanes);
  enqueue<multiply_plainly>(task_grid(tasks, kThreads), launch, product, lanes, mask, masked);
}

}  // namespace lightop::lora::gpu
