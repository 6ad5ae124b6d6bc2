// A counting sort. Each block ranks its slots in shared memory, and claims that many rows of each expert at once. One
// block then lays out the experts' rows and lists their bands. Decoding needs one block, and so one launch, for it all.
#include "quant_gemm/gpu/routing.cuh"
#include "quant_gemm/gpu/tiling.h"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kThreads = 1024, kSlotsPerThread = 4, kBlockSlots = kThreads * kSlotsPerThread;
// Experts past these are counted in global memory.
constexpr int kSharedCounts = kThreads;

struct Extent {
  int rows, bands;
};

// The sum over all earlier threads, beginning from `total`, to which the whole block's is then added.
LIGHTOP_DEVICE Extent sum_before(Extent own, Extent& total) {
  __shared__ Extent warp_sums[kThreads / kWarpSize];
  auto scan = [](Extent& sum) {
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int rows = __shfl_sync(kWholeWarp, sum.rows, lane_id() - distance);
      const int bands = __shfl_sync(kWholeWarp, sum.bands, lane_id() - distance);
      if (lane_id() >= distance) sum.rows += rows, sum.bands += bands;
    }
  };
  auto of_lane = [](Extent sum, int lane) {
    return Extent{__shfl_sync(kWholeWarp, sum.rows, lane), __shfl_sync(kWholeWarp, sum.bands, lane)};
  };
  const int warp = threadIdx.x / kWarpSize;
  Extent in_warp = own;
  scan(in_warp);
  __syncthreads();  // for the readers of an earlier call
  if (lane_id() == kWarpSize - 1) warp_sums[warp] = in_warp;
  __syncthreads();
  Extent across = lane_id() < kThreads / kWarpSize ? warp_sums[lane_id()] : Extent{};
  scan(across);
  const Extent through = of_lane(across, warp), all = of_lane(across, kWarpSize - 1);
  const Extent before{total.rows + through.rows - warp_sums[warp].rows + in_warp.rows - own.rows,
                      total.bands + through.bands - warp_sums[warp].bands + in_warp.bands - own.bands};
  total.rows += all.rows, total.bands += all.bands;
  return before;
}

LIGHTOP_DEVICE void rank_slots(const Routing& r, int* counts, bool is_alone) {
  counts[threadIdx.x] = 0;
  int experts[kSlotsPerThread], ranks[kSlotsPerThread];
  auto slot_of = [](int i) -> int { return blockIdx.x * kBlockSlots + i * kThreads + threadIdx.x; };
  unrolled<kSlotsPerThread>([&](int i) {
    const int slot = slot_of(i);
    experts[i] = slot < r.slots ? r.expert_of(slot / r.top_k, slot % r.top_k) : kNoExpert;
  });
  __syncthreads();
  unrolled<kSlotsPerThread>([&](int i) {
    if (experts[i] < 0) return;
    ranks[i] = experts[i] < kSharedCounts ? atomicAdd(counts + experts[i], 1) : atomicAdd(r.first_rows + experts[i], 1);
  });
  __syncthreads();
  if (!is_alone) {
    if (counts[threadIdx.x] > 0) counts[threadIdx.x] = atomicAdd(r.first_rows + threadIdx.x, counts[threadIdx.x]);
    __syncthreads();
  }
  unrolled<kSlotsPerThread>([&](int i) {
    if (experts[i] < 0) return;
    r.ranks[slot_of(i)] = ranks[i] + (is_alone || experts[i] >= kSharedCounts ? 0 : counts[experts[i]]);
  });
}

LIGHTOP_DEVICE void lay_out_experts(const Routing& r, const int* counts) {
  Extent total{};
  for (int first = 0; first < r.experts; first += kThreads) {
    const int expert = first + threadIdx.x, rows = expert < r.experts ? counts[expert] : 0;
    const int bands = ceil_div(rows, r.band_rows);
    const Extent before = sum_before({rows, bands}, total);
    if (expert < r.experts) r.first_rows[expert] = before.rows;
    for (int band = 0; band < bands; ++band) {
      r.panels[before.bands + band] = Panel{expert, before.bands, before.rows, rows}.part_with(band, r.band_rows);
    }
  }
  for (int band = total.bands + threadIdx.x; band < r.bands; band += kThreads) r.panels[band] = {};
}

// Between two launches, `first_rows` holds the counts.
__global__ void __launch_bounds__(kThreads) sort_slots(const __grid_constant__ Routing r, Phases phases) {
  __shared__ int counts[kSharedCounts];
  if (phases != Phases::kApply) rank_slots(r, counts, phases == Phases::kBoth);
  if (phases != Phases::kMeasure) lay_out_experts(r, phases == Phases::kBoth ? counts : r.first_rows);
}

}  // namespace

Routing::Routing(const Tensor& topk_ids, int64_t expert_count, Launch& launch)
    : ids(topk_ids),
      top_k(topk_ids.size(1)),
      slots(topk_ids.elements()),
      experts(expert_count),
      first_rows(launch.take<int>(experts)),
      ranks(launch.take<int>(slots)),
      slots_by_row(launch.take<int>(slots)),
      panels(launch.take<Panel>(most_bands(slots, experts, kFewestBandRows))) {}

void Routing::enqueue_sort(int rows_of_band, const Launch& launch) {
  band_rows = rows_of_band, bands = most_bands(slots, experts, band_rows);
  const Grid one_block{dim3(1), dim3(kThreads)};
  if (slots <= kBlockSlots && experts <= kSharedCounts)
    return enqueue<sort_slots>(one_block, launch, *this, Phases::kBoth);
  fill_zero(first_rows, experts * sizeof(int), launch);
  enqueue<sort_slots>({dim3(ceil_div(slots, kBlockSlots)), dim3(kThreads)}, launch, *this, Phases::kMeasure);
  enqueue<sort_slots>(one_block, launch, *this, Phases::kApply);
}

}  // namespace lightop::quant_gemm::gpu
