// What the GPU's attention kernels are told, and how their host code reaches them.
//
// On tensor cores a warp works on a patch of 32 queries by 32 keys. Each of a block's warps keeps 32 rows of one side,
// while the other side streams past them all. Backward has a kernel for each side, so no two threads add to one
// gradient, and results are repeatable.
#pragma once

#include "attention/problem.h"
#include "runtime/launch.h"

namespace lightop::attention::gpu {

constexpr int kPatch = 32;
constexpr int kPatchWarps = 4;
constexpr int kBlockRows = kPatch * kPatchWarps;

constexpr int query_gradient_blocks_per_multiprocessor(int64_t depth) { return depth <= 32 ? 3 : 2; }

inline bool has_chunk_steps(const HeadRows& rows) {
  return rows.column_bytes == 2 && (rows.batch_bytes | rows.head_bytes | rows.row_bytes) % 16 == 0;
}

// Whether each 16 bytes of a 16-bit tensor's rows can move at once.
inline bool has_whole_chunks(const HeadRows& rows, int64_t width) {
  return has_chunk_steps(rows) && width % 8 == 0 && reinterpret_cast<uintptr_t>(rows.data) % 16 == 0;
}

struct AttentionPlan : AttentionProblem {
  using AttentionProblem::AttentionProblem;

  // So that a kernel may index rows with an int.
  bool has_small_extents() const { return std::max({batch, heads, query_tokens + key_tokens}) < 1 << 30; }
  bool uses_tensor_cores() const {
    return suits_tensor_cores(y.dtype, std::max(depth, value_depth)) && has_small_extents();
  }
  LIGHTOP_HOST_DEVICE int64_t padded_queries() const { return round_up(queries, kBlockRows); }
  LIGHTOP_HOST_DEVICE int64_t tiles_per_head() const { return batch * ceil_div(queries, kBlockRows); }
  // Tables over relative positions are indexed by key - query + padded_queries() - 1, and cover every patch.
  LIGHTOP_HOST_DEVICE int64_t table_width() const { return padded_queries() + round_up(keys, kBlockRows); }

  float* relative_table = nullptr;  // [heads, table_width()]
  bool operands_are_aligned = false;
  bool bias_is_aligned = false;  // and has the operands' dtype
  bool bias_is_padded = false;   // to whole patches
};

// What backward knows of a query. The probability of a logit is exp2((logit - peak) * log2(e) + log2_share).
struct alignas(16) QueryFacts {
  float peak, log2_share;
  float mean_grad;  // of its probabilities, weighted by them: the sum of grad_y * y
};

struct AttentionBackwardPlan : AttentionPlan {
  AttentionBackwardPlan(const AttentionBackwardArgs& args, const lightop_context& context)
      : AttentionPlan(args, context), grad(args, layout) {}

  // Each sample has facts for whole tiles of kBlockRows queries. A packed one's begin a tile later for each earlier
  // sample, which leaves room for those samples' last tiles.
  LIGHTOP_HOST_DEVICE int64_t facts_per_head() const {
    return is_varlen() ? (query_tokens / kBlockRows + batch) * kBlockRows : batch * padded_queries();
  }
  // `first_query` is the sample's span's, and `query` counts from there.
  LIGHTOP_HOST_DEVICE QueryFacts* facts_of(int64_t sample, int64_t head, int64_t first_query, int64_t query) const {
    const int64_t first = is_varlen() ? (first_query / kBlockRows + sample) * kBlockRows : sample * padded_queries();
    return facts + head * facts_per_head() + first + query;
  }

  // Under a soft cap the logits' gradient is not the scores'.
  bool stores_score_gradient() const { return grad_logits && !softcap; }

  AttentionGradients grad;
  QueryFacts* facts = nullptr;
  HeadRows grad_logits;  // wanted only for a bias: aligned, and whole patches
  // The blocks that share each head's queries. Each of their warps sums the relative gradient in a row of its own.
  int64_t blocks_per_head = 0;
  float* relative_partials = nullptr;  // [heads, blocks_per_head, kPatchWarps, table_width()]
};

// A sum over whichever of the first three axes has a target extent of 1.
struct BroadcastSum {
  HeadRows source, target;
  int64_t source_extents[3], target_extents[3];
  int64_t width;             // the target's
  int64_t first_column = 0;  // where in the source its rows begin
};

// Of partial sums [heads, rows, table_width()], into a relative bias's gradient.
inline BroadcastSum sum_of_relative_partials(const AttentionPlan& plan, float* partials, int64_t rows,
                                             const Tensor& gradient) {
  const int64_t row_bytes = plan.table_width() * sizeof(float);
  return {{reinterpret_cast<char*>(partials), 0, rows * row_bytes, row_bytes, sizeof(float), LIGHTOP_FLOAT32},
          rows_of_heads(gradient),
          {1, plan.heads, rows},
          {1, plan.heads, 1},
          plan.offsets(),
          plan.padded_queries() - plan.queries};
}

// Writes plan.spans, and those tokens of the results that the main kernels will not.
void enqueue_spans(const AttentionPlan& plan, const TokenResults& results, const Launch& launch);
void enqueue_relative_table(const AttentionPlan& plan, const Launch& launch);
// `extents` are those of the first three axes of `padded`, whose rows are dense.
void enqueue_bias_padding(const AttentionPlan& plan, const HeadRows& padded, const int64_t* extents,
                          const Launch& launch);
void enqueue_query_facts(const AttentionBackwardPlan& plan, const Launch& launch);
// From the facts.
void enqueue_sink_gradient(const AttentionBackwardPlan& plan, const Launch& launch);
// Of a bias that is the same for all keys, from the facts too.
void enqueue_level_bias_gradient(const AttentionBackwardPlan& plan, const Tensor& grad_bias, const Launch& launch);
void enqueue_broadcast_sum(const BroadcastSum& sum, const Launch& launch);

void enqueue_tiled_forward(const AttentionPlan& plan, const Launch& launch);
void enqueue_query_gradients(const AttentionBackwardPlan& plan, const Launch& launch);
void enqueue_query_product(const AttentionBackwardPlan& plan, const Launch& launch);
void enqueue_key_product(const AttentionBackwardPlan& plan, const Launch& launch);
void enqueue_key_gradients(const AttentionBackwardPlan& plan, const Launch& launch);

// These take any valid call, slowly.
void enqueue_baseline_forward(const AttentionPlan& plan, const Launch& launch);
void enqueue_baseline_backward(const AttentionBackwardPlan& plan, const Tensor& grad_bias,
                               const Tensor& grad_relative_bias, const Launch& launch);

}  // namespace lightop::attention::gpu
