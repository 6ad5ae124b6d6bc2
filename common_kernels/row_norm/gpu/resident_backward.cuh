// Row norms on the GPU, backward. With n = (z - mean) * rstd and g = grad_y * weight,
//   grad_z = rstd * (g - mean(g) - n * mean(g * n)) + grad_sum,     without mean(g) for RMS norms.
// That is the residual's gradient, and x's once the dropout mask has been made again and applied.
//
// The work is split as in the forward kernel. Since a thread keeps its columns, it sums the parameter
// gradients in registers over all its rows, and each block leaves one partial row. Rows go last to first:
// the kernel before this one most likely went first to last, so the last rows are still in L2.
#pragma once

#include "gpu/row_reducer.cuh"
#include "gpu/row_ring.cuh"
#include "row_norm/gpu/resident_config.cuh"

namespace lightop::row_norm::gpu {

template <class Config>
__global__ void __launch_bounds__(Config::kShare.max_threads, 1)
    row_norm_backward_resident(const __grid_constant__ RowNormBackward p, const __grid_constant__ RowPlan plan) {
  constexpr int kSize = Config::kShare.chunk_size, kChunks = Config::kShare.chunks();
  constexpr bool kAdds = Config::kAdds, kCentered = Config::kCentered;
  char* ring_memory = ptx::dynamic_shared_memory();
  __shared__ RowReducer::Shared reducer_memory;

  const RowGroup<Config, Order::kDescending> group(plan);
  const RowReducer reducer(plan, reducer_memory);
  RowRing<Config, Order::kDescending, true> ring(plan, group, ring_memory);
  const RingInput saved = ring.input(0, p.saved), grad_y = ring.input(1, p.grad_y),
                  grad_sum = ring.input(2, p.grad_sum);
  auto request = [&](int step) {
    ring.fetch_scalars(p.stats, step);
    ring.fetch(saved, step);
    ring.fetch(grad_y, step);
    if (kAdds && p.grad_sum) ring.fetch(grad_sum, step);
  };

  const uint64_t seed = p.masks.dropout.seed();
  RawChunk<kSize> raw_weight[kChunks];
  unrolled<kChunks>([&](int c) { raw_weight[c] = group.load(p.weight, c); });
  ring.start(request);
  Chunk<kSize> weight[kChunks];
  unrolled<kChunks>([&](int c) { weight[c] = offset_weight<kCentered>(p, p.weight.unpack_or(1, raw_weight[c])); });

  Chunk<kSize> grad_input_bias[kChunks] = {}, grad_weight[kChunks] = {}, grad_bias[kChunks] = {};
  ring.drain(request, [&](int step) {
    const float2 stats = ring.read_scalars();
    const float mean = stats.x, rstd = stats.y;
    // With a residual the sum was saved, and the masks can wait until registers are free.
    const bool drops_elements = Config::drops_elements(p.masks);
    MaskChunk<kSize> masks[kChunks];
    if (drops_elements && !kAdds) make_masks(group, step, p.masks.global, plan.width, seed, masks);

    auto read_n = [&](int c) {
      Chunk<kSize> n = ring.read(saved, c);
      if (drops_elements && !kAdds) masks[c].apply(p.masks.dropout, n);
      unrolled<kSize>([&](int i) { n[i] = (kCentered ? n[i] - mean : n[i]) * rstd; });
      return n;
    };
    Chunk<kSize> n[kChunks], g[kChunks];
    unrolled<kChunks>([&](int c) { g[c] = ring.read(grad_y, c); });
    if (Config::drops_samples(p.masks)) {
      const float path = p.masks.row_multiplier<uint32_t>(group.row(step), seed);
      unrolled<kChunks>([&](int c) { unrolled<kSize>([&](int i) { g[c][i] *= path; }); });
    }
    float sum_g = 0, sum_gn = 0;
    unrolled<kChunks>([&](int c) {
      n[c] = read_n(c);
      unrolled<kSize>([&](int i) {
        grad_weight[c][i] += g[c][i] * n[c][i];
        if (kCentered) grad_bias[c][i] += g[c][i];
        g[c][i] *= weight[c][i];
        sum_g += g[c][i];
        sum_gn += g[c][i] * n[c][i];
      });
    });
    const float2 totals = kCentered ? reducer.sum(step, sum_g, sum_gn) : float2{0, reducer.sum(step, sum_gn)};
    const float mean_g = totals.x * p.scaling.inverse_width;
    const float mean_gn = kCentered ? totals.y * p.scaling.inverse_width : p.scaling.projection(totals.y, rstd);

    unrolled<kChunks>([&](int c) {
      // Three sets of column sums leave no registers to keep n across the reduction.
      if (kAdds && kCentered) n[c] = read_n(c);
      unrolled<kSize>([&](int i) { g[c][i] = ((kCentered ? g[c][i] - mean_g : g[c][i]) - n[c][i] * mean_gn) * rstd; });
    });
    if (kAdds && p.grad_sum) {
      unrolled<kChunks>([&](int c) {
        const Chunk<kSize> addend = ring.read(grad_sum, c);
        unrolled<kSize>([&](int i) { g[c][i] += addend[i]; });
      });
    }
    if (kAdds && p.grad_residual) unrolled<kChunks>([&](int c) { group.store(p.grad_residual, step, c, g[c]); });
    if (drops_elements) {
      if (kAdds) make_masks(group, step, p.masks.global, plan.width, seed, masks);
      unrolled<kChunks>([&](int c) { masks[c].apply(p.masks.dropout, g[c]); });
    }
    if (kAdds && p.grad_input_bias) {
      unrolled<kChunks>([&](int c) { unrolled<kSize>([&](int i) { grad_input_bias[c][i] += g[c][i]; }); });
    }
    if (p.grad_x) unrolled<kChunks>([&](int c) { group.store(p.grad_x, step, c, g[c]); });
  });

  float* scratch = reinterpret_cast<float*>(ring_memory);
  if (kAdds) group.leave_partial(p.grad_input_bias, grad_input_bias, scratch);
  group.leave_partial(p.grad_weight, grad_weight, scratch);
  if (kCentered) group.leave_partial(p.grad_bias, grad_bias, scratch);
}

template <Dtype kDtype>
void enqueue_resident(const RowNormBackward& problem, const RowPlan& plan, const Launch& launch) {
  const Form form = !problem.saved_before_dropout  ? Form::kAdd
                    : problem.masks.drops_elements ? Form::kDropout
                                                   : Form::kPlain;
  with_resident_config<kDtype, false>(plan, form, problem.centered, [&](auto config, const Grid& grid) {
    enqueue<row_norm_backward_resident<decltype(config)>>(grid, launch, problem, plan);
  });
}

}  // namespace lightop::row_norm::gpu
