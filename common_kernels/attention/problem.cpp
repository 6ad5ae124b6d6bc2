#include "attention/problem.h"

#include "runtime/error.h"

namespace lightop::attention {
namespace {

// An axis that the tensor lacks is negative.
HeadRows along_axes(const Tensor& tensor, int batch, int head, int row, int column) {
  if (!tensor) return {};
  const int bytes = dtype_bytes(tensor.dtype());
  auto step = [&](int axis) { return axis >= 0 && tensor.size(axis) > 1 ? tensor.stride(axis) * bytes : 0; };
  return {tensor.data(), step(batch), step(head), step(row), step(column), tensor.dtype()};
}

HeadRows rows_of_offsets(const Tensor& relative_bias, int64_t queries) {
  HeadRows rows = rows_of_heads(relative_bias);
  rows.data += std::max<int64_t>(queries - 1, 0) * rows.column_bytes;
  rows.row_bytes = -rows.column_bytes;
  return rows;
}

}  // namespace

HeadRows AttentionLayout::rows_of(const Tensor& tensor) const {
  HeadRows rows = along_axes(tensor, batch_axis, head_axis, row_axis(), is_varlen() ? 2 : 3);
  if (tensor && tensor.width() <= 1) rows.column_bytes = dtype_bytes(tensor.dtype());
  return rows;
}

HeadRows AttentionLayout::rows_of(const Tensor& own, const Tensor& packed, int part) const {
  if (!packed) return rows_of(own);
  if (packed.rank() == 5) {
    HeadRows rows = along_axes(packed, batch_axis, 3, row_axis(), 4);
    const int bytes = dtype_bytes(packed.dtype());
    if (packed.elements() > 0) rows.data += part * packed.stride(2) * bytes;
    if (packed.width() <= 1) rows.column_bytes = bytes;
    return rows;
  }
  HeadRows rows = rows_of(packed);
  rows.data += part * (packed.width() / 3) * rows.column_bytes;
  return rows;
}

HeadRows rows_of_scores(const Tensor& tensor) {
  const int rank = tensor ? tensor.rank() : 0;
  return along_axes(tensor, rank - 4, rank - 3, rank - 2, rank - 1);
}

int64_t score_extent(const Tensor& tensor, int axis) { return tensor.rank() + axis < 4 ? 1 : tensor.size(axis - 4); }

HeadRows rows_of_heads(const Tensor& tensor) {
  return along_axes(tensor, -1, 0, -1, tensor && tensor.rank() > 1 ? 1 : -1);
}

template <class Args>
void AttentionProblem::read(const Args& args, const lightop_context& context) {
  layout = {static_cast<int>(args.batch_axis), static_cast<int>(args.head_axis)};
  const Tensor& keyed = args.qkv ? args.y : args.k;
  heads = args.y.size(layout.head_axis), kv_heads = keyed.size(layout.head_axis);
  group = kv_heads > 0 ? heads / kv_heads : 0;
  value_depth = args.y.width(), depth = args.qkv ? value_depth : args.q.width();
  queries = query_tokens = args.y.size(layout.row_axis()), keys = key_tokens = keyed.size(layout.row_axis());
  if (layout.is_varlen()) {
    batch = args.q_starts.size(0) - 1;
    queries = std::min(args.max_q, query_tokens), keys = std::min(args.max_k, key_tokens);
    // No tensor has these extents, so nothing else bounds their product.
    if (static_cast<double>(batch) * std::max<int64_t>(heads, 1) * (queries + keys + 1) >= 0x1p55) {
      fail(LIGHTOP_UNSUPPORTED, batch, " samples of up to ", queries, " queries and ", keys, " keys are too many");
    }
  } else {
    batch = args.y.size(layout.batch_axis);
  }

  q = layout.rows_of(args.q, args.qkv, 0);
  k = layout.rows_of(args.k, args.qkv, 1);
  v = layout.rows_of(args.v, args.qkv, 2);
  y = layout.rows_of(args.y);
  masked_out = rows_of_scores(args.masked_out), bias = rows_of_scores(args.bias), stats = rows_of_scores(args.stats);
  relative_bias = rows_of_offsets(args.relative_bias, queries);
  sinks = rows_of_heads(args.sinks);
  key_lengths = Int32s(args.key_lengths), query_starts = Int32s(args.q_starts), key_starts = Int32s(args.k_starts);
  scale = args.has_scale ? args.scale : 1 / std::sqrt(static_cast<double>(std::max<int64_t>(depth, 1)));
  softcap = args.softcap, scale_under_cap = softcap ? scale / softcap : 0;
  causal = args.causal;
  window = args.window < (causal ? keys : std::max(queries, keys)) ? args.window : 0;
  dropout = Dropout(args.p, true, args.seed, args.fixed_seed);

  const bool is_shard = GlobalRows(args.y, context).is_shard;
  first_global_head = is_shard ? context.shard_offset[layout.head_axis] : 0;
  heads_per_sample = layout.is_varlen() ? 0 : is_shard ? context.global_shape[layout.head_axis] : heads;
  if (is_shard && !layout.is_varlen()) first_global_head += context.shard_offset[layout.batch_axis] * heads_per_sample;
}

AttentionProblem::AttentionProblem(const AttentionArgs& args, const lightop_context& context) { read(args, context); }

AttentionProblem::AttentionProblem(const AttentionBackwardArgs& args, const lightop_context& context) {
  read(args, context);
}

AttentionGradients::AttentionGradients(const AttentionBackwardArgs& args, const AttentionLayout& layout)
    : y(layout.rows_of(args.grad_y)),
      q(layout.rows_of(args.grad_q, args.grad_qkv, 0)),
      k(layout.rows_of(args.grad_k, args.grad_qkv, 1)),
      v(layout.rows_of(args.grad_v, args.grad_qkv, 2)),
      sinks(rows_of_heads(args.grad_sinks)) {}

TokenResults::TokenResults(const AttentionProblem& problem)
    : each{{problem.y, problem.query_starts, problem.query_tokens, problem.heads, problem.value_depth},
           {problem.stats, problem.query_starts, problem.query_tokens, problem.heads, 2}} {}

TokenResults::TokenResults(const AttentionProblem& problem, const AttentionGradients& grads)
    : each{{grads.q, problem.query_starts, problem.query_tokens, problem.heads, problem.depth},
           {grads.k, problem.key_starts, problem.key_tokens, problem.kv_heads, problem.depth},
           {grads.v, problem.key_starts, problem.key_tokens, problem.kv_heads, problem.value_depth}} {}

}  // namespace lightop::attention
