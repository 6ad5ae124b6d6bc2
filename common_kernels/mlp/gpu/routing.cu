// A stable counting sort. Each block ranks its slots, a warp for each expert adds up the blocks' counts, and each block
// then places its slots. Decoding needs one block, and so one launch, for it all.
#include "mlp/gpu/routing.cuh"

namespace lightop::mlp::gpu {

using namespace lightop::gemm::gpu;

namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
enum Phase { kRank = 1, kAdd = 2, kPlace = 4 };

LIGHTOP_DEVICE int64_t own_slot() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

LIGHTOP_DEVICE int expert_of(const Routing& r, int64_t slot) {
  if (slot >= r.slot_count) return kNoExpert;
  return r.ids.expert(static_cast<int>(slot) / r.top_k, static_cast<int>(slot) % r.top_k, r.experts);
}

LIGHTOP_DEVICE int& count_of(const Routing& r, int64_t expert, int block) {
  return r.counts[expert * r.blocks + block];
}

// The sum over this lane and the earlier ones.
LIGHTOP_DEVICE int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_sync(kWholeWarp, value, lane_id() - distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

// A slot's rank waits in `rows`.
LIGHTOP_DEVICE void rank_slots(const Routing& r, int* experts) {
  const int own = experts[threadIdx.x] = expert_of(r, own_slot());
  for (int64_t expert = threadIdx.x; expert < r.experts; expert += kThreads) count_of(r, expert, blockIdx.x) = 0;
  __syncthreads();
  if (own < 0) return;
  int rank = 0, count = 0;
#pragma unroll 16
  for (int other = 0; other < kThreads; ++other) {
    rank = other == threadIdx.x ? count : rank;
    count += experts[other] == own;
  }
  r.rows[own_slot()] = rank;
  if (rank == 0) count_of(r, own, blockIdx.x) = count;
}

// Each count becomes the sum of those before it.
LIGHTOP_DEVICE void add_counts(const Routing& r) {
  constexpr int kAtOnce = 8;
  for (int64_t expert = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; expert < r.experts;
       expert += gridDim.x * kWarps) {
    int total = 0;
    for (int first = 0; first < r.blocks; first += kAtOnce * kWarpSize) {
      const int block = first + lane_id() * kAtOnce;
      int counts[kAtOnce], sum = 0;
      unrolled<kAtOnce>([&](int i) { sum += counts[i] = block + i < r.blocks ? count_of(r, expert, block + i) : 0; });
      const int through = running_sum(sum);
      int before = total + through - sum;
      unrolled<kAtOnce>([&](int i) {
        if (block + i < r.blocks) count_of(r, expert, block + i) = before;
        before += counts[i];
      });
      total += __shfl_sync(kWholeWarp, through, kWarpSize - 1);
    }
    if (lane_id() == 0) r.totals[expert] = total;
  }
}

// Every block adds up the totals for itself. A lone block's counts are the totals.
LIGHTOP_DEVICE void place_slots(const Routing& r, int* starts) {
  __shared__ int warp_totals[kWarps];
  const int64_t slot = own_slot();
  const int own = expert_of(r, slot);
  int row = own < 0 ? own : r.rows[slot] + (r.blocks > 1 ? count_of(r, own, blockIdx.x) : 0), passed = 0;
  for (int64_t first = 0; first <= r.experts; first += kThreads) {
    const int64_t expert = first + threadIdx.x;
    const int total = expert < r.experts ? (r.blocks > 1 ? r.totals : r.counts)[expert] : 0;
    const int through = running_sum(total);
    if (lane_id() == kWarpSize - 1) warp_totals[threadIdx.x / kWarpSize] = through;
    __syncthreads();
    int start = passed + through - total;
    unrolled<kWarps>([&](int warp) {
      start += warp < threadIdx.x / kWarpSize ? warp_totals[warp] : 0, passed += warp_totals[warp];
    });
    starts[threadIdx.x] = start;
    if (blockIdx.x == 0 && expert <= r.experts) r.starts[expert] = start;
    __syncthreads();
    if (own >= first && own < first + kThreads) row += starts[own - first];
  }
  if (slot >= r.slot_count) return;
  r.rows[slot] = row;
  if (row < 0) return;
  const int token = static_cast<int>(slot) / r.top_k;
  r.slots[row] = slot, r.tokens[row] = token,
  r.weights[row] = element(r.slot_weights, token, slot - token * r.top_k, 0);
}

__global__ void __launch_bounds__(kThreads) sort_slots(const __grid_constant__ Routing r, int phases) {
  __shared__ __align__(16) int scratch[kThreads];
  if (phases & kRank) rank_slots(r, scratch);
  if (phases & kAdd) add_counts(r);
  __syncthreads();
  if (phases & kPlace) place_slots(r, scratch);
}

}  // namespace

Routing::Routing(const Tensor& topk_ids, const Tensor& topk_weights, int64_t expert_count, Launch& launch)
    : SortedSlots(topk_ids, topk_weights, expert_count, launch),
      blocks(std::max<int64_t>(ceil_div(topk_ids.elements(), kThreads), 1)),
      counts(launch.take<int>(experts, blocks)),
      totals(launch.take<int>(experts)) {}

void Routing::enqueue_sort(const Launch& launch) const {
  const Grid by_slots{dim3(blocks), dim3(kThreads)};
  if (blocks == 1) return enqueue<sort_slots>(by_slots, launch, *this, kRank | kPlace);
  enqueue<sort_slots>(by_slots, launch, *this, int{kRank});
  enqueue<sort_slots>(striding_grid(int64_t{experts} * kWarpSize, kThreads, launch), launch, *this, int{kAdd});
  enqueue<sort_slots>(by_slots, launch, *this, int{kPlace});
}

}  // namespace lightop::mlp::gpu
