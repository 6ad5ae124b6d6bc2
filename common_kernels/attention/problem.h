// What the CPU and GPU attention kernels agree on.
//
// For each batch and head, with q, k and v as matrices of a row for each position,
//   logit = scale * q k^T + bias + relative_bias[key - query + queries - 1], or minus infinity where a key is hidden
//   p = softmax(logit), or zeros for a query that sees no key
//   y = dropout(p) v
// Dropout's mask is that of a tensor [batch, heads, queries, keys]. With g = dropout(grad_y v^T), backward is
//   grad_logit = p * (g - sum(grad_y * y)).
// No kernel keeps the probabilities. Forward saves two numbers for each query, private to its device, from which
// backward makes them again.
#pragma once

#include <cmath>

#include "generated/attention_args.h"
#include "generated/attention_backward_args.h"
#include "runtime/dropout.h"
#include "runtime/gpu_features.h"

namespace lightop::attention {

constexpr int kMostTensorCoreDepth = 128;

// Whatever is not known counts as suiting them.
constexpr bool suits_tensor_cores(Dtype dtype, int64_t depth) {
  return kHasTensorCores && dtype != LIGHTOP_FLOAT32 && depth <= kMostTensorCoreDepth;
}

// A tensor as [batch, head, row, column], with strides in bytes. They are zero along axes that it broadcasts over.
struct HeadRows {
  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }
  LIGHTOP_HOST_DEVICE char* address(int64_t batch, int64_t head, int64_t row = 0, int64_t column = 0) const {
    return data + batch * batch_bytes + head * head_bytes + row * row_bytes + column * column_bytes;
  }

  char* data = nullptr;
  int64_t batch_bytes = 0, head_bytes = 0, row_bytes = 0, column_bytes = 0;
  Dtype dtype = LIGHTOP_NONE;
};

// Where a call's tensors keep their batch and heads.
struct AttentionLayout {
  int row_axis() const { return 3 - batch_axis - head_axis; }
  HeadRows rows_of(const Tensor& tensor) const;
  // q, k or v for `part` 0, 1 or 2: `own`, or else that third of each row of `packed`.
  HeadRows rows_of(const Tensor& own, const Tensor& packed, int part) const;

  int batch_axis, head_axis;
};

// A mask, a bias or its gradient, with a row for each query and a column for each key.
HeadRows rows_of_scores(const Tensor& tensor);
// Its extent along an axis of [batch, heads, queries, keys], which is 1 if it lacks that.
int64_t score_extent(const Tensor& tensor, int axis);
// A relative bias or its gradient, with one row for each head.
HeadRows rows_of_heads(const Tensor& tensor);

struct AttentionProblem {
  AttentionProblem(const AttentionArgs& args, const lightop_context& context);
  AttentionProblem(const AttentionBackwardArgs& args, const lightop_context& context);

  LIGHTOP_HOST_DEVICE int64_t query_rows() const { return batch * heads * queries; }
  LIGHTOP_HOST_DEVICE int64_t offsets() const { return queries + keys - (queries + keys > 0); }

  // The causal mask lines the last query up with the last key.
  template <class Int>
  LIGHTOP_HOST_DEVICE Int visible_keys(Int query) const {
    const Int all = keys, later_queries = static_cast<Int>(queries) - 1 - query;
    return !causal || later_queries <= 0 ? all : later_queries < all ? all - later_queries : 0;
  }

  // The index in dropout's mask of a query's first key.
  LIGHTOP_HOST_DEVICE uint64_t mask_index(int64_t sample, int64_t head, int64_t query) const {
    return ((first_global_head + sample * global_heads + head) * queries + query) * keys;
  }

  AttentionLayout layout;
  int64_t batch, heads, kv_heads, queries, keys, depth;
  int64_t group;  // heads of q to each of k and v
  HeadRows q, k, v, y, masked_out, bias;
  HeadRows relative_bias;  // as one of the scores' shape, whose rows step backwards
  HeadRows stats;          // absent from a forward call that has no backward
  float scale;
  bool causal;
  Dropout dropout;
  uint64_t first_global_head, global_heads;  // where a shard lies among all samples' heads

 private:
  template <class Args>
  void read(const Args& args, const lightop_context& context);
};

// Those that are not wanted are absent. All but grad_y have dense rows.
struct AttentionGradients {
  AttentionGradients(const AttentionBackwardArgs& args, const AttentionLayout& layout);

  HeadRows y, q, k, v;
};

}  // namespace lightop::attention
