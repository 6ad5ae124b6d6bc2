// Row norms on the GPU, backward. With n = (z - mean) * rstd and g = grad_y * weight,
//   grad_z = rstd * (g - mean(g) - n * mean(g * n)) + grad_sum,     without mean(g) for RMS norms.
// That is the residual's gradient, and x's once the dropout mask has been made again and applied.
//
// The work is split as in the forward kernel. Since a thread keeps its columns, it sums the parameter
// gradients in registers over all its rows, and each block leaves one partial row. Rows go last to first:
// the kernel before this one most likely went first to last, so the last rows are still in L2.
#pragma once

#include "gpu/dropout.cuh"
#include "gpu/row_reducer.cuh"
#include "gpu/row_ring.cuh"
#include "row_norm/resident_config.cuh"

namespace lightop::gpu {

template <class Config>
__global__ void __launch_bounds__(Config::kShare.max_threads(), 1)
    row_norm_backward_resident(const __grid_constant__ RowNormBackward p, const __grid_constant__ RowPlan plan) {
  constexpr int kSize = Config::kShare.chunk_size, kChunks = Config::kShare.chunks();
  constexpr bool kFused = Config::kFused, kCentered = Config::kCentered;
  enum Slot { kSaved, kGradY, kGradSum };
  extern __shared__ __align__(16) char ring_memory[];
  __shared__ RowReducer::Shared reducer_memory;

  const RowGroup<Config> group(plan, Order::kDescending);
  const RowReducer reducer(plan, reducer_memory);
  RowRing<Config, true> ring(plan, group, ring_memory);
  auto request = [&](int step) {
    ring.fetch_scalars(p.stats, step);
    ring.fetch(kSaved, p.saved, step);
    ring.fetch(kGradY, p.grad_y, step);
    if (kFused && p.grad_sum) ring.fetch(kGradSum, p.grad_sum, step);
  };

  await_prior_kernel();
  const uint64_t seed = kFused ? p.masks.dropout.seed() : 0;
  RawChunk<kSize> raw_weight[kChunks];
  unrolled<kChunks>([&](int c) { raw_weight[c] = p.weight.load<kSize>(group.column(c), group.owned(c)); });
  ring.start(request);
  Chunk<kSize> weight[kChunks];
  unrolled<kChunks>([&](int c) { weight[c] = p.weight.unpack_or(1, raw_weight[c]); });

  Chunk<kSize> grad_input_bias[kChunks] = {}, grad_weight[kChunks] = {}, grad_bias[kChunks] = {};
  ring.drain(request, [&](int step) {
    const float2 stats = ring.read_scalars();
    const float mean = stats.x, rstd = stats.y;
    const bool drops_elements = kFused && p.masks.drops_elements;
    const bool drops_samples = kFused && kCentered && p.masks.drops_samples;
    const float path = drops_samples ? p.masks.sample_multiplier(group.row(step), seed) : 1;
    MaskChunk<kSize> mask[kChunks];
    if (drops_elements) {
      const int64_t row_start = p.masks.global.first_element(group.row(step));
      unrolled<kChunks>([&](int c) { mask[c] = aligned_mask<kSize>(row_start + group.column(c), seed); });
    }

    // The fused forms have no registers to keep n and g across the reduction, so they read the ring twice.
    auto read_operands = [&](int c, Chunk<kSize>& n, Chunk<kSize>& grad_y) {
      n = ring.read(kSaved, p.saved, c);
      if (drops_elements && p.saved_before_dropout) mask[c].apply(p.masks.dropout, n);
      unrolled<kSize>([&](int i) { n[i] = (kCentered ? n[i] - mean : n[i]) * rstd; });
      grad_y = ring.read(kGradY, p.grad_y, c);
      if (drops_samples) unrolled<kSize>([&](int i) { grad_y[i] *= path; });
    };
    constexpr bool kRereads = kFused && kCentered;
    Chunk<kSize> n[kChunks], g[kChunks];
    float sum_g = 0, sum_gn = 0;
    unrolled<kChunks>([&](int c) {
      read_operands(c, n[c], g[c]);
      unrolled<kSize>([&](int i) {
        grad_weight[c][i] += g[c][i] * n[c][i];
        if (kCentered) grad_bias[c][i] += g[c][i];
        g[c][i] *= weight[c][i];
        sum_g += g[c][i];
        sum_gn += g[c][i] * n[c][i];
      });
    });
    const float2 totals = kCentered ? reducer.sum(step, sum_g, sum_gn) : float2{0, reducer.sum(step, sum_gn)};
    const float mean_g = totals.x * p.inverse_width, mean_gn = totals.y * p.inverse_width;

    unrolled<kChunks>([&](int c) {
      if (kRereads) {
        read_operands(c, n[c], g[c]);
        unrolled<kSize>([&](int i) { g[c][i] *= weight[c][i]; });
      }
      Chunk<kSize> grad;
      unrolled<kSize>([&](int i) { grad[i] = ((kCentered ? g[c][i] - mean_g : g[c][i]) - n[c][i] * mean_gn) * rstd; });
      if (kFused && p.grad_sum) {
        const Chunk<kSize> grad_sum = ring.read(kGradSum, p.grad_sum, c);
        unrolled<kSize>([&](int i) { grad[i] += grad_sum[i]; });
      }
      if (kFused && p.grad_residual) group.store(p.grad_residual, step, c, grad);
      if (drops_elements) mask[c].apply(p.masks.dropout, grad);
      if (kFused && p.grad_input_bias) unrolled<kSize>([&](int i) { grad_input_bias[c][i] += grad[i]; });
      if (p.grad_x) group.store(p.grad_x, step, c, grad);
    });
  });

  float* scratch = reinterpret_cast<float*>(ring_memory);
  if (kFused) group.leave_partial(p.grad_input_bias, grad_input_bias, scratch);
  group.leave_partial(p.grad_weight, grad_weight, scratch);
  if (kCentered) group.leave_partial(p.grad_bias, grad_bias, scratch);
}

template <Dtype kDtype>
void enqueue_resident(const RowNormBackward& problem, const RowPlan& plan, const Launch& launch) {
  const bool fused =
      problem.grad_sum || problem.grad_residual || problem.grad_input_bias || problem.masks.dropout.active;
  with_resident_config<kDtype>(plan, fused, problem.centered, [&](auto config, const Grid& grid) {
    enqueue<row_norm_backward_resident<decltype(config)>>(grid, launch, problem, plan);
  });
}

}  // namespace lightop::gpu
