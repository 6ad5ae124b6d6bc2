// Attention at any dtype and depth, a pair of a query and a key at a time. A warp makes each piece of each result,
// and its lanes lie along the depth.
#include "attention/gpu/elements.cuh"
#include "gpu/launch.cuh"

namespace lightop::attention::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kLaneColumns = 8, kSlab = kLaneColumns * kWarpSize;

// Its query and key count from the sample's first.
struct Pair {
  LIGHTOP_DEVICE Pair(const AttentionPlan& plan, int64_t sample, int64_t head, int64_t query = 0, int64_t key = 0)
      : sample(sample), head(head), query(query), key(key), span(plan.span<int64_t>(sample)) {}

  int64_t sample, head, query, key;
  SpanOf<int64_t> span;
};

struct ScoreExtents {
  int64_t samples, heads, queries;
};

// One row of q, k, v or y, or of a gradient.
struct Row {
  LIGHTOP_DEVICE Row(const HeadRows& rows, int64_t sample, int64_t head, int64_t row)
      : data(rows.address(sample, head, row)), column_bytes(rows.column_bytes), dtype(rows.dtype) {}
  LIGHTOP_DEVICE float operator[](int64_t column) const { return load_element(data + column * column_bytes, dtype); }

  char* data;
  int64_t column_bytes;
  Dtype dtype;
};

LIGHTOP_DEVICE Row query_row(const HeadRows& rows, const Pair& at) {
  return {rows, at.sample, at.head, at.span.first_query + at.query};
}

LIGHTOP_DEVICE Row key_row(const HeadRows& rows, const Pair& at, const AttentionPlan& plan) {
  return {rows, at.sample, at.head / plan.group, at.span.first_key + at.key};
}

LIGHTOP_DEVICE float dot(Row a, Row b, int64_t depth) {
  float sum = 0;
#pragma unroll 1
  for (int64_t column = lane_id(); column < depth; column += kWarpSize) sum += a[column] * b[column];
  sum_over_lanes(kWarpSize, sum);
  return sum;
}

struct Logit {
  float value;
  float slope;  // of the soft cap
};

// The pair must be within the band.
LIGHTOP_DEVICE Logit logit_of(const Pair& at, const AttentionPlan& plan) {
  auto address = [&](const HeadRows& rows) { return rows.address(at.sample, at.head, at.query, at.key); };
  if (plan.masked_out && *address(plan.masked_out)) return {-INFINITY, 1};
  float product = dot(query_row(plan.q, at), key_row(plan.k, at, plan), plan.depth), slope = 1;
  if (plan.softcap) product = squashed(product, plan), slope = fmaf(-product, product, 1);
  float logit = fmaf(product, outer_scale(plan), plan.bias ? load_element(address(plan.bias), plan.bias.dtype) : 0);
  if (plan.relative_bias) logit += load_element(address(plan.relative_bias), plan.relative_bias.dtype);
  return {logit, slope};
}

LIGHTOP_DEVICE float multiplier_of(const Pair& at, const AttentionPlan& plan) {
  if (!plan.dropout.active) return 1;
  const uint64_t first = plan.mask_index(at.sample, at.head, at.span.first_query + at.query);
  return plan.dropout.multiplier(first + at.key, plan.dropout.seed());
}

struct Weights {
  float dropped_probability, grad_logit, grad_score;
};

__device__ __noinline__ Weights weights_of(Pair at, const AttentionBackwardPlan& plan) {
  if (!plan.band(at.span).sees(at.query, at.key)) return {};
  const QueryFacts facts = *plan.facts_of(at.sample, at.head, at.span.first_query, at.query);
  const Logit logit = logit_of(at, plan);
  const float probability = exp_below(logit.value, facts.peak, facts.log2_share);
  const float multiplier = multiplier_of(at, plan);
  const float grad = dot(query_row(plan.grad.y, at), key_row(plan.v, at, plan), plan.value_depth);
  const float grad_logit = probability * (multiplier * grad - facts.mean_grad);
  return {probability * multiplier, grad_logit, grad_logit * logit.slope};
}

// A weighted sum of some columns of rows.
struct Slab {
  template <class Body>
  LIGHTOP_DEVICE void for_each_column(Body body) {
    unrolled<kLaneColumns>([&](int i) {
      if (const int64_t column = first + i * kWarpSize + lane_id(); column < depth) body(column, sums[i]);
    });
  }
  LIGHTOP_DEVICE void add(float weight, Row row) {
    for_each_column([&](int64_t column, float& sum) { sum += weight * row[column]; });
  }
  LIGHTOP_DEVICE void store(float factor, Row row) {
    for_each_column([&](int64_t column, float sum) {
      store_element(row.data + column * row.column_bytes, row.dtype, factor * sum);
    });
  }

  int64_t first, depth;
  float sums[kLaneColumns] = {};
};

// Calls body(sample, head, row), each time with a whole warp.
template <class Body>
LIGHTOP_DEVICE void for_each_row(int64_t batch, int64_t heads, int64_t rows, Body body) {
  for_each_block_task(ceil_div(batch * heads * rows, kWarps), [&](int64_t task) {
    const int64_t index = task * kWarps + threadIdx.x / kWarpSize;
    if (index < batch * heads * rows) body(index / rows / heads, index / rows % heads, index % rows);
  });
}

// Calls body(pair) at each key within the band of the pair's query.
template <class Body>
LIGHTOP_DEVICE void for_each_key(Pair at, const AttentionPlan& plan, Body body) {
  const auto band = plan.band(at.span);
  for (at.key = band.first_key(at.query); at.key < band.end_key(at.query); ++at.key) body(at);
}

__global__ void forward(const __grid_constant__ AttentionPlan plan) {
  for_each_row(plan.batch, plan.heads, plan.queries, [&](int64_t sample, int64_t head, int64_t query) {
    const Pair own(plan, sample, head, query);
    if (query >= own.span.queries) return;
    const float sink = sink_of(plan, head);
    float peak = fmaxf(kNoPeakYet, sink), total = 0;
    for_each_key(own, plan, [&](const Pair& at) { peak = fmaxf(peak, logit_of(at, plan).value); });
    for (int64_t first = 0; first == 0 || first < plan.value_depth; first += kSlab) {
      Slab slab{first, plan.value_depth};
      total = exp_below(sink, peak);
      for_each_key(own, plan, [&](const Pair& at) {
        const float weight = exp_below(logit_of(at, plan).value, peak);
        total += weight;
        slab.add(weight * multiplier_of(at, plan), key_row(plan.v, at, plan));
      });
      slab.store((total == 0 ? 0 : 1 / total) + own.span.filler(), query_row(plan.y, own));
    }
    if (plan.stats && lane_id() == 0) save_stats(plan, sample, head, own.span.first_query + query, peak, total);
  });
}

__global__ void query_gradients(const __grid_constant__ AttentionBackwardPlan plan) {
  for_each_row(plan.batch, plan.heads, plan.queries, [&](int64_t sample, int64_t head, int64_t query) {
    const Pair own(plan, sample, head, query);
    for (int64_t first = 0; query < own.span.queries && first < plan.depth; first += kSlab) {
      Slab slab{first, plan.depth};
      for_each_key(own, plan,
                   [&](const Pair& at) { slab.add(weights_of(at, plan).grad_score, key_row(plan.k, at, plan)); });
      slab.store(plan.scale + own.span.filler(), query_row(plan.grad.q, own));
    }
  });
}

__global__ void key_gradients(const __grid_constant__ AttentionBackwardPlan plan) {
  for_each_row(plan.batch, plan.kv_heads, plan.keys, [&](int64_t sample, int64_t kv_head, int64_t key) {
    const Pair own(plan, sample, kv_head * plan.group, 0, key);
    if (key >= plan.rows_of_key_gradients(own.span)) return;
    const auto band = plan.band(own.span);
    const int64_t end_query = key < band.keys ? band.end_query(key) : 0;
    for (int64_t first = 0; first < max(plan.depth, plan.value_depth); first += kSlab) {
      Slab grad_k{first, plan.depth}, grad_v{first, plan.value_depth};
      for (Pair at = own; at.head < own.head + plan.group; ++at.head) {
        for (at.query = band.first_query(key); at.query < end_query; ++at.query) {
          const Weights weights = weights_of(at, plan);
          grad_k.add(weights.grad_score, query_row(plan.q, at));
          grad_v.add(weights.dropped_probability, query_row(plan.grad.y, at));
        }
      }
      if (plan.grad.k) grad_k.store(plan.scale + own.span.filler(), key_row(plan.grad.k, own, plan));
      if (plan.grad.v) grad_v.store(1 + own.span.filler(), key_row(plan.grad.v, own, plan));
    }
  });
}

// The gradient has these extents, which are 1 along the axes that are summed. Calls term(pair) for what is summed.
template <class Term>
LIGHTOP_DEVICE void sum_to_bias(const AttentionPlan& plan, const HeadRows& grad, ScoreExtents extents, int64_t keys,
                                Term term) {
  const int64_t samples = plan.batch / extents.samples, heads = plan.heads / extents.heads;
  const int64_t queries = plan.queries / extents.queries;
  for_each_row(extents.samples, extents.heads, extents.queries * keys, [&](int64_t sample, int64_t head, int64_t at) {
    const int64_t query = at / keys, key = at % keys;
    float sum = 0;
    for (int64_t i = 0; i < samples * heads * queries; ++i) {
      sum += term(Pair(plan, sample + i / queries / heads, head + i / queries % heads, query + i % queries, key));
    }
    if (lane_id() == 0) store_element(grad.address(sample, head, query, key), grad.dtype, sum);
  });
}

__global__ void bias_gradient(const __grid_constant__ AttentionBackwardPlan plan, HeadRows grad, ScoreExtents extents) {
  sum_to_bias(plan, grad, extents, plan.keys, [&](const Pair& at) { return weights_of(at, plan).grad_logit; });
}

__global__ void level_bias_gradient(const __grid_constant__ AttentionBackwardPlan plan, HeadRows grad,
                                    ScoreExtents extents) {
  sum_to_bias(plan, grad, extents, 1, [&](const Pair& at) {
    const QueryFacts facts = *plan.facts_of(at.sample, at.head, 0, at.query);
    return exp_below(sink_of(plan, at.head), facts.peak, facts.log2_share) * facts.mean_grad;
  });
}

__global__ void relative_gradient(const __grid_constant__ AttentionBackwardPlan plan, HeadRows grad) {
  for_each_row(1, plan.heads, plan.offsets(), [&](int64_t, int64_t head, int64_t offset) {
    const int64_t distance = offset - (plan.queries - 1), end = min(plan.queries, plan.keys - distance);
    float sum = 0;
    for (int64_t sample = 0; sample < plan.batch; ++sample) {
      for (int64_t query = max(-distance, int64_t{0}); query < end; ++query) {
        sum += weights_of({plan, sample, head, query, query + distance}, plan).grad_logit;
      }
    }
    if (lane_id() == 0) store_element(grad.address(0, head, 0, offset), grad.dtype, sum);
  });
}

Grid warp_grid(int64_t warps) { return task_grid(ceil_div(warps, kWarps), kWarps * kWarpSize); }

ScoreExtents extents_of(const Tensor& scores) {
  return {score_extent(scores, 0), score_extent(scores, 1), score_extent(scores, 2)};
}

}  // namespace

void enqueue_level_bias_gradient(const AttentionBackwardPlan& plan, const Tensor& grad_bias, const Launch& launch) {
  if (!plan.sinks) return fill_zero(grad_bias, launch);
  enqueue<level_bias_gradient>(warp_grid(grad_bias.elements()), launch, plan, rows_of_scores(grad_bias),
                               extents_of(grad_bias));
}

void enqueue_baseline_forward(const AttentionPlan& plan, const Launch& launch) {
  enqueue<forward>(warp_grid(plan.query_rows()), launch, plan);
}

void enqueue_baseline_backward(const AttentionBackwardPlan& plan, const Tensor& grad_bias,
                               const Tensor& grad_relative_bias, const Launch& launch) {
  if (plan.grad.q) enqueue<query_gradients>(warp_grid(plan.query_rows()), launch, plan);
  if (plan.grad.k || plan.grad.v) {
    enqueue<key_gradients>(warp_grid(plan.batch * plan.kv_heads * plan.keys), launch, plan);
  }
  if (grad_bias) {
    enqueue<bias_gradient>(warp_grid(grad_bias.elements()), launch, plan, rows_of_scores(grad_bias),
                           extents_of(grad_bias));
  }
  if (grad_relative_bias) {
    enqueue<relative_gradient>(warp_grid(grad_relative_bias.elements()), launch, plan,
                               rows_of_heads(grad_relative_bias));
  }
}

}  // namespace lightop::attention::gpu
