// Chooses attention's GPU kernels, and lays out their workspace.
#include "attention/gpu/plan.h"
#include "attention/sm90/entry.h"
#include "gpu/chunk.cuh"
#include "gpu/launch.cuh"

namespace lightop::attention::gpu {

using namespace lightop::gpu;

namespace {

void prepare_spans(AttentionPlan& plan, const TokenResults& results, Launch& launch) {
  if (!plan.is_varlen()) return;
  plan.spans = launch.take<Span>(plan.batch);
  if (!launch.sizing()) enqueue_spans(plan, results, launch);
}

// 16-bit scores in the workspace, with these extents before the keys, which are padded to whole patches.
HeadRows take_scores(const int64_t* extents, const AttentionPlan& plan, Launch& launch) {
  const int64_t row_bytes = 2 * round_up(plan.keys, kPatch);
  char* data = launch.take<char>(extents[0], extents[1], extents[2], row_bytes);
  const int64_t head_bytes = extents[2] * row_bytes, batch_bytes = extents[1] * head_bytes;
  auto step = [&](int axis, int64_t bytes) { return extents[axis] == 1 ? 0 : bytes; };
  return {data, step(0, batch_bytes), step(1, head_bytes), step(2, row_bytes), 2, plan.y.dtype};
}

// Copying a bias whose rows are not whole chunks costs less than reading it an element at a time for each sample.
// Hopper's copy engine can read no other, so there it pays even for a few queries.
void pad_ragged_bias(AttentionPlan& plan, bool is_on_hopper, Launch& launch) {
  const HeadRows& bias = plan.bias;
  if (bias.dtype != plan.y.dtype || bias.column_bytes == 0 || has_chunk_steps(bias)) return;
  if (plan.queries < kPatch && !is_on_hopper) return;
  const int64_t extents[3] = {bias.batch_bytes ? plan.batch : 1, bias.head_bytes ? plan.heads : 1,
                              bias.row_bytes ? round_up(plan.queries, kPatch) : 1};
  const HeadRows padded = take_scores(extents, plan, launch);
  if (!launch.sizing() && plan.keys > 0) enqueue_bias_padding(plan, padded, extents, launch);
  plan.bias = padded;
  plan.bias_is_padded = true;
}

void prepare_tiles(AttentionPlan& plan, bool is_on_hopper, Launch& launch) {
  plan.operands_are_aligned = has_whole_chunks(plan.q, plan.depth) && has_whole_chunks(plan.k, plan.depth) &&
                              has_whole_chunks(plan.v, plan.value_depth);
  pad_ragged_bias(plan, is_on_hopper, launch);
  plan.bias_is_aligned = plan.bias.dtype == plan.y.dtype && has_whole_chunks(plan.bias, 0);
  if (!plan.relative_bias) return;
  plan.relative_table = launch.take<float>(plan.heads, plan.table_width());
  if (!launch.sizing()) enqueue_relative_table(plan, launch);
}

// The logits' gradient goes straight to a bias of their own shape and dtype, if that is whole patches. Any other
// needs the returned sum.
BroadcastSum route_bias_gradient(AttentionBackwardPlan& plan, const Tensor& grad_bias, Launch& launch) {
  if (!grad_bias) return {};
  BroadcastSum sum{{}, rows_of_scores(grad_bias), {plan.batch, plan.heads, plan.queries}, {}, plan.keys};
  int64_t elements = grad_bias.elements();
  if (grad_bias.dtype() == plan.y.dtype && grad_bias.rows() == plan.query_rows() &&
      (plan.queries | plan.keys) % kPatch == 0) {
    plan.grad_logits = sum.target;
    sum = {};
  } else {
    for (int axis = 0; axis < 3; ++axis) sum.target_extents[axis] = score_extent(grad_bias, axis);
    const int64_t extents[3] = {plan.batch, plan.heads, round_up(plan.queries, kPatch)};
    plan.grad_logits = sum.source = take_scores(extents, plan, launch);
    elements = extents[0] * extents[1] * extents[2] * round_up(plan.keys, kPatch);
  }
  // Hidden patches are never visited.
  if (plan.causal || plan.window || plan.key_lengths || plan.masked_out) {
    fill_zero(plan.grad_logits.data, 2 * elements, launch);
  }
  return sum;
}

// Only as many blocks as keep the device busy have partial rows, so that memory is linear in the length. They make one
// wave or two, whichever ends sooner.
int64_t blocks_for_relative_gradient(const AttentionPlan& plan, const Launch& launch) {
  const int64_t resident = query_gradient_blocks_per_multiprocessor(std::max(plan.depth, plan.value_depth)) *
                           device_of(launch).multiprocessors;
  const int64_t tiles = plan.tiles_per_head();
  auto tiles_per_block = [&](int waves) {
    return ceil_div(tiles, std::max<int64_t>(waves * resident / plan.heads, 1));
  };
  return ceil_div(tiles, tiles_per_block(tiles_per_block(1) < 2 * tiles_per_block(2) ? 1 : 2));
}

BroadcastSum route_relative_gradient(AttentionBackwardPlan& plan, const Tensor& grad_relative_bias, Launch& launch) {
  plan.blocks_per_head = grad_relative_bias ? blocks_for_relative_gradient(plan, launch) : plan.tiles_per_head();
  if (!grad_relative_bias) return {};
  const int64_t rows = plan.blocks_per_head * kPatchWarps;
  plan.relative_partials = launch.take<float>(plan.heads, rows, plan.table_width());
  return sum_of_relative_partials(plan, plan.relative_partials, rows, grad_relative_bias);
}

void enqueue_tiled_backward(AttentionBackwardPlan& plan, const Launch& launch) {
  plan.operands_are_aligned &= has_whole_chunks(plan.grad.y, plan.value_depth);
  if (plan.grad.k || plan.grad.v || plan.grad_logits) enqueue_key_gradients(plan, launch);
  if (plan.relative_partials || (plan.grad.q && !plan.stores_score_gradient())) {
    enqueue_query_gradients(plan, launch);
  } else if (plan.grad.q) {
    enqueue_query_product(plan, launch);
  }
}

}  // namespace

void attention(const AttentionArgs& args, Launch& launch) {
  AttentionPlan plan(args, launch.context());
  prepare_spans(plan, TokenResults(plan), launch);
  if (plan.query_rows() == 0) return;
  const bool is_on_hopper = hopper::may_take(plan, launch);
  if (is_on_hopper || plan.uses_tensor_cores()) prepare_tiles(plan, is_on_hopper, launch);
  if (is_on_hopper && hopper::run_forward(plan, launch)) return;
  if (!launch.sizing()) (plan.uses_tensor_cores() ? enqueue_tiled_forward : enqueue_baseline_forward)(plan, launch);
}

void attention_backward(const AttentionBackwardArgs& args, Launch& launch) {
  AttentionBackwardPlan plan(args, launch.context());
  const bool has_no_scores = plan.query_rows() == 0 || plan.keys == 0;
  if (has_no_scores) {
    for (const Tensor& grad : {args.grad_q, args.grad_k, args.grad_v, args.grad_qkv, args.grad_bias,
                               args.grad_relative_bias, args.grad_sinks}) {
      fill_zero(grad, launch);
    }
  }
  prepare_spans(plan, TokenResults(plan, plan.grad), launch);
  if (has_no_scores) return;
  const bool bias_is_level = args.grad_bias && args.grad_bias.width() == 1;
  const Tensor grad_bias = bias_is_level ? Tensor() : args.grad_bias;
  plan.facts = launch.take<QueryFacts>(plan.heads, plan.facts_per_head());
  const bool is_tiled = plan.uses_tensor_cores() && plan.y.dtype == plan.q.dtype && plan.grad.y.dtype == plan.q.dtype;
  const bool is_on_hopper = hopper::may_take(plan, launch);
  BroadcastSum relative_sum{}, dense_sum{};
  if (is_tiled) relative_sum = route_relative_gradient(plan, args.grad_relative_bias, launch);
  if (is_tiled || is_on_hopper) {
    dense_sum = route_bias_gradient(plan, grad_bias, launch);
    prepare_tiles(plan, is_on_hopper, launch);
  }
  const bool has_run = is_on_hopper && hopper::run_backward(plan, args.grad_relative_bias, launch);
  if (launch.sizing()) return;

  if (!has_run || bias_is_level || plan.grad.sinks) enqueue_query_facts(plan, launch);
  if (bias_is_level) enqueue_level_bias_gradient(plan, args.grad_bias, launch);
  if (plan.grad.sinks) enqueue_sink_gradient(plan, launch);
  if (!has_run) {
    if (!is_tiled || !is_aligned(plan.grad_logits.data, 16)) {
      return enqueue_baseline_backward(plan, grad_bias, args.grad_relative_bias, launch);
    }
    enqueue_tiled_backward(plan, launch);
    if (relative_sum.target) enqueue_broadcast_sum(relative_sum, launch);
  }
  if (dense_sum.target) enqueue_broadcast_sum(dense_sum, launch);
}

}  // namespace lightop::attention::gpu
