// The product for few rows, as in decoding, where the time goes on reading the weights.
//
// A block takes one slab of a tile, so that a small layer still fills the card. A wavefront reads a step of the slab
// straight into registers, which for 4-bit weights is one load of 1,024 consecutive bytes, and the block's wavefronts
// take the steps in turn. The rows come through the cache, a few to each pass over the slab. Threads meet only to add
// their totals.
#include "quant_gemm/hip/lines.cuh"
#include "quant_gemm/hip/tactics.h"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kWaves = 4, kThreads = kWaves * kWarpSize, kPassRows = 4;
static_assert(kWarpSize == kSlabChannels * kQuarters);

// Integers are exact at any depth.
template <Form kForm>
using WideTotal = std::conditional_t<sums_exactly(kForm), int64_t, float>;

// This thread's share of the sums of one channel and the rows from `first_row`.
template <Form kForm>
LIGHTOP_DEVICE void add_steps(const Product& p, const Tile& tile, Channel<kForm> channel, int first_row,
                              WideTotal<kForm> (&totals)[kPassRows]) {
  const int quarter = threadIdx.x % kQuarters, steps = p.steps / p.terms;
  const auto for_each_row = [&](auto body) {
    unrolled<kPassRows>([&](int r) {
      if (first_row + r < tile.rows) body(r);
    });
  };
#pragma unroll 1
  for (int step = threadIdx.x / kWarpSize; step < steps; step += kWaves) {
    const WeightQuarter<kForm> weights(p, channel, step, quarter);
    RowQuarter<kForm> rows[kPassRows];
    for_each_row([&](int r) { rows[r] = {p, row_line(p, tile, first_row + r), step, quarter}; });
    Sum<kForm> sums[kPassRows] = {};
    unrolled<kParts>([&](int part) {
      const Part<kForm> factors = weights[part];
      for_each_row([&](int r) {
        const Part<kForm> values = rows[r][part];
        unrolled<kPartWords<kForm>>([&](int i) { multiply_add(sums[r], factors.words[i], values.words[i]); });
      });
      if (!ends_group<kForm>(p, part)) return;
      [[maybe_unused]] const float scale = channel.group_scale(p, step, part);
      unrolled<kPassRows>([&](int r) {
        if constexpr (sums_exactly(kForm)) {
          totals[r] += static_cast<int>(sums[r]);
        } else {
          totals[r] += as_float(sums[r]) * scale;
        }
        sums[r] = 0;
      });
    });
  }
}

template <Form kForm>
__global__ void __launch_bounds__(kThreads) multiply_streamed(const __grid_constant__ Product p, int64_t tasks) {
  __shared__ WideTotal<kForm> shares[kPassRows][kThreads];
  for_each_block_task(tasks, [&](int64_t task) {
    const Panel panel = p.panel_of(task / kTileSlabs, kFewestBandRows);
    if (panel.rows == 0) return;
    const Tile tile = p.tile_of(panel, task / kTileSlabs, kFewestBandRows);
    const int first_channel = task % kTileSlabs * kSlabChannels;
    if (tile.first_channel + first_channel >= p.channels) return;
#pragma unroll 1
    for (int first_row = 0; first_row < tile.rows; first_row += kPassRows) {
      WideTotal<kForm> totals[kPassRows] = {};
      add_steps<kForm>(p, tile, {p, tile, first_channel + lane_id() / kQuarters}, first_row, totals);
      __syncthreads();  // for the readers of the pass before
      unrolled<kPassRows>([&](int r) { shares[r][threadIdx.x] = totals[r]; });
      __syncthreads();
      if (threadIdx.x >= kPassRows * kSlabChannels) continue;
      const int row = threadIdx.x / kSlabChannels, channel = threadIdx.x % kSlabChannels;
      WideTotal<kForm> total = 0;
      unrolled<kWaves * kQuarters>(
          [&](int i) { total += shares[row][i / kQuarters * kWarpSize + channel * kQuarters + i % kQuarters]; });
      finish<kForm>(p, tile, first_row + row, first_channel + channel, total);
    }
  });
}

}  // namespace

void enqueue_streamed_slabs(const Product& p, const Launch& launch) {
  const int64_t tasks = int64_t{p.bands} * p.columns() * kTileSlabs;
  with_form(p.form, [&](auto form) {
    enqueue<multiply_streamed<decltype(form)::value>>(task_grid(tasks, kThreads), launch, p, tasks);
  });
}

}  // namespace lightop::quant_gemm::gpu
