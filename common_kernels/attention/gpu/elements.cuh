// Single elements and chunks of attention's tensors, at any dtype, stride and alignment.
#pragma once

#include <cfloat>

#include "attention/gpu/plan.h"
#include "gpu/chunk.cuh"
#include "gpu/ptx.cuh"

namespace lightop::attention::gpu {

using namespace lightop::gpu;

constexpr int kChunk = 8;
constexpr float kLog2E = 1.442695041f;
// Finite, so that a hidden key's minus infinity can be taken from it.
constexpr float kNoPeakYet = -FLT_MAX;

LIGHTOP_DEVICE float load_element(const char* address, Dtype dtype) {
  return unpack(load_whole<1>(address, dtype), dtype)[0];
}

LIGHTOP_DEVICE void store_element(char* address, Dtype dtype, float value) {
  store_whole(address, dtype, pack(Chunk<1>{value}, dtype));
}

LIGHTOP_DEVICE RawChunk<kChunk> load_strided(const char* address, int64_t column_bytes, Dtype dtype,
                                             ElementSet elements) {
  return load_some<kChunk>(address, dtype, elements, column_bytes >> (dtype == LIGHTOP_FLOAT32 ? 2 : 1));
}

// Out of line, because a tiled kernel has no registers to spare for a path that it rarely takes.
static __device__ __noinline__ Chunk<kChunk> load_any_chunk(const char* address, int64_t column_bytes, Dtype dtype,
                                                            ElementSet elements) {
  return unpack(load_strided(address, column_bytes, dtype, elements), dtype);
}

// The difference comes first: a logit may be the lowest finite number, as frameworks write masks.
LIGHTOP_DEVICE float exp_below(float logit, float peak, float log2_share) {
  return ptx::exp2(fmaf(logit - peak, kLog2E, log2_share));
}

LIGHTOP_DEVICE float exp_below(float logit, float peak) { return ptx::exp2((logit - peak) * kLog2E); }

// A score is outer_scale times the product of a query and a key, which a soft cap squashes first.
LIGHTOP_DEVICE float outer_scale(const AttentionPlan& plan) { return plan.softcap ? plan.softcap : plan.scale; }
LIGHTOP_DEVICE float squashed(float product, const AttentionPlan& plan) {
  return tanhf(product * plan.scale_under_cap);
}

LIGHTOP_DEVICE float sink_of(const AttentionPlan& plan, int64_t head) {
  return plan.sinks ? load_element(plan.sinks.address(0, head), plan.sinks.dtype) : -INFINITY;
}

// Adds a sink to a query's finished softmax. Returns the factor by which that shrinks the sums made about the old peak.
LIGHTOP_DEVICE float absorb_sink(float sink, float& peak, float& total) {
  const float higher = fmaxf(peak, sink), shrink = exp_below(peak, higher);
  total = total * shrink + exp_below(sink, higher), peak = higher;
  return shrink;
}

// `total` is the sum of the exponentials about `peak`, the sink's included, and zero if there is none.
LIGHTOP_DEVICE void save_stats(const AttentionPlan& plan, int64_t sample, int64_t head, int64_t row, float peak,
                               float total) {
  float* stats = reinterpret_cast<float*>(plan.stats.address(sample, head, row));
  stats[0] = peak, stats[1] = total == 0 ? -INFINITY : -log2f(total);
}

}  // namespace lightop::attention::gpu
