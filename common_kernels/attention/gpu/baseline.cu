// Attention at any dtype and depth, a pair of a query and a key at a time. A warp makes each piece of each result,
// and its lanes lie along the depth.
#include "attention/gpu/elements.cuh"
#include "gpu/launch.cuh"

namespace lightop::attention::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kLaneColumns = 8, kSlab = kLaneColumns * kWarpSize;

struct Pair {
  int64_t sample, head, query, key;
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

LIGHTOP_DEVICE Row query_row(const HeadRows& rows, Pair at) { return {rows, at.sample, at.head, at.query}; }

LIGHTOP_DEVICE Row key_row(const HeadRows& rows, Pair at, const AttentionPlan& plan) {
  return {rows, at.sample, at.head / plan.group, at.key};
}

LIGHTOP_DEVICE float dot(Row a, Row b, int64_t depth) {
  float sum = 0;
#pragma unroll 1
  for (int64_t column = lane_id(); column < depth; column += kWarpSize) sum += a[column] * b[column];
  sum_over_lanes(kWarpSize, sum);
  return sum;
}

LIGHTOP_DEVICE float logit_of(Pair at, const AttentionPlan& plan) {
  auto address = [&](const HeadRows& rows) { return rows.address(at.sample, at.head, at.query, at.key); };
  if (at.key >= plan.visible_keys(at.query) || (plan.masked_out && *address(plan.masked_out))) return -INFINITY;
  const float product = dot(query_row(plan.q, at), key_row(plan.k, at, plan), plan.depth);
  float logit = fmaf(product, plan.scale, plan.bias ? load_element(address(plan.bias), plan.bias.dtype) : 0);
  if (plan.relative_bias) logit += load_element(address(plan.relative_bias), plan.relative_bias.dtype);
  return logit;
}

LIGHTOP_DEVICE float multiplier_of(Pair at, const AttentionPlan& plan) {
  if (!plan.dropout.active) return 1;
  return plan.dropout.multiplier(plan.mask_index(at.sample, at.head, at.query) + at.key, plan.dropout.seed());
}

struct Weights {
  float dropped_probability, grad_logit;
};

__device__ __noinline__ Weights weights_of(Pair at, const AttentionBackwardPlan& plan) {
  const QueryFacts facts = *plan.facts_of(at.sample, at.head, at.query);
  const float probability = exp_below(logit_of(at, plan), facts.peak, facts.log2_share);
  const float multiplier = multiplier_of(at, plan);
  const float grad = dot(query_row(plan.grad.y, at), key_row(plan.v, at, plan), plan.depth);
  return {probability * multiplier, probability * (multiplier * grad - facts.mean_grad)};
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

__global__ void forward(const __grid_constant__ AttentionPlan plan) {
  for_each_row(plan.batch, plan.heads, plan.queries, [&](int64_t sample, int64_t head, int64_t query) {
    Pair at{sample, head, query, 0};
    float peak = kNoPeakYet, total = 0;
    for (at.key = 0; at.key < plan.keys; ++at.key) peak = fmaxf(peak, logit_of(at, plan));
    for (int64_t first = 0; first == 0 || first < plan.depth; first += kSlab) {
      Slab slab{first, plan.depth};
      for (total = 0, at.key = 0; at.key < plan.visible_keys(query); ++at.key) {
        const float weight = exp_below(logit_of(at, plan), peak);
        total += weight;
        slab.add(weight * multiplier_of(at, plan), key_row(plan.v, at, plan));
      }
      slab.store(total == 0 ? 0 : 1 / total, query_row(plan.y, at));
    }
    if (plan.stats && lane_id() == 0) save_stats(plan, sample, head, query, peak, total);
  });
}

__global__ void query_gradients(const __grid_constant__ AttentionBackwardPlan plan) {
  for_each_row(plan.batch, plan.heads, plan.queries, [&](int64_t sample, int64_t head, int64_t query) {
    for (int64_t first = 0; first < plan.depth; first += kSlab) {
      Slab slab{first, plan.depth};
      for (Pair at{sample, head, query, 0}; at.key < plan.visible_keys(query); ++at.key) {
        slab.add(weights_of(at, plan).grad_logit, key_row(plan.k, at, plan));
      }
      slab.store(plan.scale, {plan.grad.q, sample, head, query});
    }
  });
}

__global__ void key_gradients(const __grid_constant__ AttentionBackwardPlan plan) {
  for_each_row(plan.batch, plan.kv_heads, plan.keys, [&](int64_t sample, int64_t kv_head, int64_t key) {
    for (int64_t first = 0; first < plan.depth; first += kSlab) {
      Slab grad_k{first, plan.depth}, grad_v = grad_k;
      for (int64_t head = kv_head * plan.group; head < (kv_head + 1) * plan.group; ++head) {
        for (Pair at{sample, head, 0, key}; at.query < plan.queries; ++at.query) {
          const Weights weights = weights_of(at, plan);
          grad_k.add(weights.grad_logit, query_row(plan.q, at));
          grad_v.add(weights.dropped_probability, query_row(plan.grad.y, at));
        }
      }
      if (plan.grad.k) grad_k.store(plan.scale, {plan.grad.k, sample, kv_head, key});
      if (plan.grad.v) grad_v.store(1, {plan.grad.v, sample, kv_head, key});
    }
  });
}

// The gradient has these extents, which are 1 along the axes that are summed.
__global__ void bias_gradient(const __grid_constant__ AttentionBackwardPlan plan, HeadRows grad, Pair extents) {
  const int64_t samples = plan.batch / extents.sample, heads = plan.heads / extents.head;
  const int64_t queries = plan.queries / extents.query;
  for_each_row(extents.sample, extents.head, extents.query * plan.keys, [&](int64_t sample, int64_t head, int64_t at) {
    const int64_t query = at / plan.keys, key = at % plan.keys;
    float sum = 0;
    for (int64_t term = 0; term < samples * heads * queries; ++term) {
      const Pair pair{sample + term / queries / heads, head + term / queries % heads, query + term % queries, key};
      sum += weights_of(pair, plan).grad_logit;
    }
    if (lane_id() == 0) store_element(grad.address(sample, head, query, key), grad.dtype, sum);
  });
}

__global__ void relative_gradient(const __grid_constant__ AttentionBackwardPlan plan, HeadRows grad) {
  for_each_row(1, plan.heads, plan.offsets(), [&](int64_t, int64_t head, int64_t offset) {
    const int64_t distance = offset - (plan.queries - 1), end = min(plan.queries, plan.keys - distance);
    float sum = 0;
    for (int64_t sample = 0; sample < plan.batch; ++sample) {
      for (int64_t query = max(-distance, int64_t{0}); query < end; ++query) {
        sum += weights_of({sample, head, query, query + distance}, plan).grad_logit;
      }
    }
    if (lane_id() == 0) store_element(grad.address(0, head, 0, offset), grad.dtype, sum);
  });
}

Grid warp_grid(int64_t warps) { return task_grid(ceil_div(warps, kWarps), kWarps * kWarpSize); }

}  // namespace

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
    const Pair extents{score_extent(grad_bias, 0), score_extent(grad_bias, 1), score_extent(grad_bias, 2), plan.keys};
    enqueue<bias_gradient>(warp_grid(grad_bias.elements()), launch, plan, rows_of_scores(grad_bias), extents);
  }
  if (grad_relative_bias) {
    enqueue<relative_gradient>(warp_grid(grad_relative_bias.elements()), launch, plan,
                               rows_of_heads(grad_relative_bias));
  }
}

}  // namespace lightop::attention::gpu
