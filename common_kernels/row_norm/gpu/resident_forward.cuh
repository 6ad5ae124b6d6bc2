// Row norms on the GPU, forward:  z = dropout(x + input_bias) + residual,
//                                 y = droppath((z - mean) * rstd * weight + bias).
//
// The grid is persistent (gpu/row_plan.h). A thread owns the same columns in all its rows, so it loads
// the parameters once. Rows arrive through a prefetch ring and stay in registers until they are written,
// and mean and variance come from a single reduction about a pivot.
#pragma once

#include "gpu/row_reducer.cuh"
#include "gpu/row_ring.cuh"
#include "row_norm/gpu/resident_config.cuh"

namespace lightop::row_norm::gpu {

template <class Config>
__global__ void __launch_bounds__(Config::kShare.max_threads, 1)
    row_norm_resident(const __grid_constant__ RowNormForward p, const __grid_constant__ RowPlan plan) {
  constexpr int kSize = Config::kShare.chunk_size, kChunks = Config::kShare.chunks();
  constexpr bool kAdds = Config::kAdds, kCentered = Config::kCentered;
  char* ring_memory = ptx::dynamic_shared_memory();
  __shared__ RowReducer::Shared reducer_memory;
  if (is_small_grid()) ptx::let_next_kernel_start();

  const RowGroup<Config, Order::kAscending> group(plan);
  const RowReducer reducer(plan, reducer_memory);
  RowRing<Config, Order::kAscending, false> ring(plan, group, ring_memory);
  const RingInput x = ring.input(0, p.x), residual = ring.input(1, p.residual);
  auto request = [&](int step) {
    ring.fetch(x, step);
    if (kAdds) ring.fetch(residual, step);
  };

  // The parameters are requested first and used last, so they do not queue behind the rows.
  const uint64_t seed = p.masks.dropout.seed();
  RawChunk<kSize> raw_input_bias[kChunks], raw_weight[kChunks], raw_bias[kChunks];
  unrolled<kChunks>([&](int c) {
    if (kAdds) raw_input_bias[c] = group.load(p.input_bias, c);
    raw_weight[c] = group.load(p.weight, c);
    if (kCentered) raw_bias[c] = group.load(p.bias, c);
  });
  ring.start(request);
  Chunk<kSize> input_bias[kChunks], weight[kChunks], bias[kChunks];
  float warp_count = 0;
  unrolled<kChunks>([&](int c) {
    if (kAdds) input_bias[c] = p.input_bias.unpack_or(0, raw_input_bias[c]);
    weight[c] = offset_weight<kCentered>(p, p.weight.unpack_or(1, raw_weight[c]));
    if (kCentered) bias[c] = p.bias.unpack_or(0, raw_bias[c]);
    warp_count += __popc(group.owned(c));
  });
  sum_over_lanes(reducer.lanes(), warp_count);
  // These only choose pivots, so they need not be exact.
  const float inverse_warp_count = __fdividef(1, fmaxf(warp_count, 1));
  const float inverse_pivot_count = __fdividef(1, max(__popc(group.owned(0)), 1));

  ring.drain(request, [&](int step) {
    Chunk<kSize> z[kChunks];
    unrolled<kChunks>([&](int c) { z[c] = ring.read(x, c); });
    if (kAdds && p.input_bias) {
      unrolled<kChunks>([&](int c) { unrolled<kSize>([&](int i) { z[c][i] += input_bias[c][i]; }); });
    }
    if (Config::drops_elements(p.masks)) {
      MaskChunk<kSize> masks[kChunks];
      make_masks(group, step, p.masks.global, plan.width, seed, masks);
      unrolled<kChunks>([&](int c) { masks[c].apply(p.masks.dropout, z[c]); });
    }
    if (kAdds) {
      unrolled<kChunks>([&](int c) {
        const Chunk<kSize> addend = ring.read(residual, c);
        unrolled<kSize>([&](int i) { z[c][i] += addend[i]; });
        // Normalise the sum as it is stored, since that is what backward will see.
        const RawChunk<kSize> rounded = pack(z[c], Config::dtype(p.residual));
        if (p.sum) group.store(p.sum, step, c, rounded);
        z[c] = unpack(rounded, Config::dtype(p.residual));
      });
    }

    // From here on z is measured from the pivot, and `offset` is the mean measured from it.
    float pivot = 0, sum = 0, squares = 0, offset = 0, variance;
    if (kCentered) {
      unrolled<kSize>([&](int i) { pivot += z[0][i]; });
      pivot = first_of_lanes(pivot * inverse_pivot_count, reducer.lanes());
      unrolled<kChunks>([&](int c) {
        const float chunk_pivot = group.reaches(c) ? pivot : 0;
        unrolled<kSize>([&](int i) { z[c][i] -= chunk_pivot; });
        if (Config::kRagged) keep_only(group.owned(c), z[c]);
      });
    }
    unrolled<kChunks>([&](int c) {
      float chunk_sum = z[c][0], chunk_squares = z[c][0] * z[c][0];
      unrolled<kSize - 1>([&](int i) { chunk_sum += z[c][i + 1], chunk_squares += z[c][i + 1] * z[c][i + 1]; });
      sum += chunk_sum, squares += chunk_squares;
    });
    if (kCentered) {
      const Moments<float> row = reducer.merge(step, {pivot, sum, squares, warp_count}, inverse_warp_count);
      offset = row.pivot - pivot + row.sum * p.scaling.inverse_width;
      variance = row.variance(p.scaling.inverse_width);
    } else {
      variance = reducer.sum(step, squares) * p.scaling.inverse_width;
    }
    const float rstd = rsqrtf(kCentered ? variance + p.eps : p.scaling.clamped(variance + p.eps));
    if (p.stats && group.is_leader() && group.has_row(step)) {
      float* stats = p.stats + 2u * group.row(step);
      stats[0] = pivot + offset, stats[1] = rstd;
    }

    const float shift = -offset * rstd;
    unrolled<kChunks>([&](int c) {
      unrolled<kSize>([&](int i) {
        z[c][i] = kCentered ? (z[c][i] * rstd + shift) * weight[c][i] + bias[c][i] : z[c][i] * rstd * weight[c][i];
      });
    });
    if (Config::drops_samples(p.masks)) {
      const float path = p.masks.row_multiplier<uint32_t>(group.row(step), seed);
      unrolled<kChunks>([&](int c) { unrolled<kSize>([&](int i) { z[c][i] *= path; }); });
    }
    unrolled<kChunks>([&](int c) { group.store(p.y, step, c, z[c]); });
  });
}

template <Dtype kDtype>
void enqueue_resident(const RowNormForward& problem, const RowPlan& plan, const Launch& launch) {
  const Form form = problem.residual ? Form::kAdd : problem.masks.drops_elements ? Form::kDropout : Form::kPlain;
  with_resident_config<kDtype, true>(plan, form, problem.centered, [&](auto config, const Grid& grid) {
    enqueue<row_norm_resident<decltype(config)>>(grid, launch, problem, plan);
  });
}

}  // namespace lightop::row_norm::gpu
