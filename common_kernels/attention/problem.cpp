#include "attention/problem.h"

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
  HeadRows rows = along_axes(tensor, batch_axis, head_axis, row_axis(), 3);
  if (tensor && tensor.width() <= 1) rows.column_bytes = dtype_bytes(tensor.dtype());
  return rows;
}

HeadRows AttentionLayout::rows_of(const Tensor& own, const Tensor& packed, int part) const {
  if (!packed) return rows_of(own);
  HeadRows rows = rows_of(packed);
  rows.data += part * (packed.width() / 3) * rows.column_bytes;
  return rows;
}

HeadRows rows_of_scores(const Tensor& tensor) {
  const int rank = tensor ? tensor.rank() : 0;
  return along_axes(tensor, rank - 4, rank - 3, rank - 2, rank - 1);
}

int64_t score_extent(const Tensor& tensor, int axis) { return tensor.rank() + axis < 4 ? 1 : tensor.size(axis - 4); }

HeadRows rows_of_heads(const Tensor& tensor) { return along_axes(tensor, -1, 0, -1, 1); }

template <class Args>
void AttentionProblem::read(const Args& args, const lightop_context& context) {
  layout = {static_cast<int>(args.batch_axis), static_cast<int>(args.head_axis)};
  const Tensor& keyed = args.qkv ? args.qkv : args.k;
  batch = args.y.size(layout.batch_axis), depth = args.y.width();
  heads = args.y.size(layout.head_axis), kv_heads = keyed.size(layout.head_axis);
  queries = args.y.size(layout.row_axis()), keys = keyed.size(layout.row_axis());
  group = kv_heads > 0 ? heads / kv_heads : 0;

  q = layout.rows_of(args.q, args.qkv, 0);
  k = layout.rows_of(args.k, args.qkv, 1);
  v = layout.rows_of(args.v, args.qkv, 2);
  y = layout.rows_of(args.y);
  masked_out = rows_of_scores(args.masked_out), bias = rows_of_scores(args.bias), stats = rows_of_scores(args.stats);
  relative_bias = rows_of_offsets(args.relative_bias, queries);
  scale = args.has_scale ? args.scale : 1 / std::sqrt(static_cast<double>(std::max<int64_t>(depth, 1)));
  causal = args.causal;
  dropout = Dropout(args.p, true, args.seed, args.fixed_seed);

  first_global_head = 0, global_heads = heads;
  if (GlobalRows(args.y, context).is_shard) {
    global_heads = context.global_shape[layout.head_axis];
    first_global_head = context.shard_offset[layout.batch_axis] * global_heads + context.shard_offset[layout.head_axis];
  }
}

AttentionProblem::AttentionProblem(const AttentionArgs& args, const lightop_context& context) { read(args, context); }

AttentionProblem::AttentionProblem(const AttentionBackwardArgs& args, const lightop_context& context) {
  read(args, context);
}

AttentionGradients::AttentionGradients(const AttentionBackwardArgs& args, const AttentionLayout& layout)
    : y(layout.rows_of(args.grad_y)),
      q(layout.rows_of(args.grad_q, args.grad_qkv, 0)),
      k(layout.rows_of(args.grad_k, args.grad_qkv, 1)),
      v(layout.rows_of(args.grad_v, args.grad_qkv, 2)) {}

}  // namespace lightop::attention
