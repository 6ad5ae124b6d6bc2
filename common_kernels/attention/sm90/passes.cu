// Lays out each pass's workspace, describes its tensors to the copy engine, and launches it.
#include "attention/sm90/entry.h"
#include "attention/sm90/operand.h"
#include "attention/sm90/schedule.h"
#include "gpu/chunk.cuh"
#include "gpu/launch.cuh"

namespace lightop::attention::hopper {
namespace {

using namespace lightop::gpu;

bool has_readable_steps(const HeadRows& rows) {
  constexpr uint64_t kMostStride = uint64_t{1} << 40;
  return !rows || (gpu::has_chunk_steps(rows) &&
                   static_cast<uint64_t>(rows.batch_bytes | rows.head_bytes | rows.row_bytes) < kMostStride);
}

template <class... Tensors>
bool have_readable_steps(Dtype dtype, const Tensors&... tensors) {
  return ((has_readable_steps(tensors) && (!tensors || tensors.dtype == dtype)) && ...);
}

template <class... Tensors>
bool are_aligned(const Tensors&... tensors) {
  return (is_aligned(tensors.data, 16) && ...);
}

// One pass: its job, and the short launches round it.
class PassLaunch {
 public:
  PassLaunch(Pass pass, const AttentionPlan& plan, bool is_fixed, Launch& launch)
      : form(form_of(pass, plan, launch)), job{{}, {}, {}, {}, {}, {}, plan}, launch_(launch) {
    job.schedule = schedule_of(form, plan, is_fixed, launch);
    if (plan.masked_out) take_packed_mask();
  }

  bool is_split() const { return job.schedule.parts.value > 1; }

  // Directs a result to `target`, or if the tasks are split to parts in the workspace.
  void route(int index, const Operand& target) {
    Result& result = job.results[index] = {target.rows, 0, static_cast<int>(target.width)};
    if (!is_split() || !target.rows) return;
    const int64_t row_bytes = target.width * sizeof(float), head_bytes = target.tokens * row_bytes;
    const int64_t sample_bytes = target.heads * head_bytes;
    result.part_bytes = target.samples * sample_bytes;
    char* parts = launch_.take<char>(job.schedule.parts.value, result.part_bytes);
    result.rows = {parts,          job.plan.is_varlen() ? 0 : sample_bytes, head_bytes, row_bytes, sizeof(float),
                   LIGHTOP_FLOAT32};
  }

  // Once, before the first run.
  void prepare() {
    const AttentionPlan& plan = job.plan;
    const Operand q = Operand::along_queries(plan.q, plan.depth, plan);
    const Operand grad_y = Operand::along_queries(job.grad_y, plan.value_depth, plan);
    const Operand k = Operand::along_keys(plan.k, plan.depth, plan);
    const Operand v = Operand::along_keys(plan.v, plan.value_depth, plan);
    const bool is_key_side = form.is_key_side();
    const int rows = job.schedule.rows_per_head.value;
    job.resident[0] = (is_key_side ? k : q).tiles(rows, job.schedule.heads_per_tile);
    job.first = (is_key_side ? q : k).tiles(form.columns());
    job.second = (is_key_side ? grad_y : v).tiles(form.columns());
    if (form.pass != Pass::kForward) job.resident[1] = (is_key_side ? v : grad_y).tiles(rows);
    if (form.pass == Pass::kQueryGradient)
      job.y_tiles = Operand::along_queries(plan.y, plan.value_depth, plan).tiles(rows);
    if (is_key_side) {
      constexpr int kFloats = sizeof(Facts) / sizeof(float);
      job.fact_tiles =
          tiled_map(reinterpret_cast<char*>(job.facts), CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_SWIZZLE_NONE,
                    {{kFloats, sizeof(float), kFloats},
                     {plan.heads * job.facts_per_head, sizeof(Facts), form.columns() / kPanel}});
    }
    if (const HeadRows& bias = plan.bias) {
      const int queries = std::min(rows, kPanel);
      job.bias = tiled_map(bias.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_SWIZZLE_128B,
                           {{plan.keys, 2, kPanel},
                            {plan.queries, bias.row_bytes, queries},
                            {plan.heads, bias.head_bytes, kPanel / queries},
                            {plan.batch, bias.batch_bytes, 1}});
    }
    if (job.mask) enqueue_mask_packing(job, is_key_side, mask_matrices_, launch_);
  }

  void run() const {
    if (job.schedule.claimed) fill_zero(job.schedule.claimed, sizeof(int), launch_);
    with_constant<Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(job.plan.q.dtype, [&](auto dtype) {
      (form.is_key_side()            ? enqueue_key_side<dtype()>
       : form.pass == Pass::kForward ? enqueue_forward<dtype()>
                                     : enqueue_query_side<dtype()>)(form, job, launch_);
    });
  }

  Form form;
  Job job;

 private:
  // An axis that the mask broadcasts over is not written out, so a padding mask stays linear in the length.
  void take_packed_mask() {
    const AttentionPlan& plan = job.plan;
    const HeadRows& source = plan.masked_out;
    const bool is_key_side = form.is_key_side();
    const bool varies_down = is_key_side ? source.column_bytes : source.row_bytes;
    const bool varies_across = is_key_side ? source.row_bytes : source.column_bytes;
    const int64_t columns = !varies_across ? 1 : is_key_side ? plan.queries : plan.keys;
    const int heads = source.head_bytes ? plan.heads : 1;

    PackedMask& mask = job.mask;
    mask.sample_step = source.batch_bytes ? heads : 0, mask.head_step = source.head_bytes != 0;
    mask.rows = !varies_down ? 1 : is_key_side ? plan.keys : plan.queries;
    mask.patches_down = ceil_div(mask.rows, kPanel);
    mask.patches_across = round_up(ceil_div(columns, kPanel), PackedMask::kPatchesPerWord);
    mask.across_bits = varies_across ? ~0 : PackedMask::kPatchesPerWord - 1;
    mask_matrices_ = (source.batch_bytes ? plan.batch : 1) * heads;
    mask.visible = launch_.take<uint16_t>(mask_matrices_, mask.rows, mask.patches_across, 4);
    mask.patches = launch_.take<uint8_t>(mask_matrices_, mask.patches_down, mask.patches_across);
  }

  Launch& launch_;
  int64_t mask_matrices_ = 0;
};

// Each team has rows of partial sums for the few heads that its run of tasks touches.
gpu::BroadcastSum route_relative_gradient(PassLaunch& pass, const Tensor& gradient, Launch& launch) {
  Job& job = pass.job;
  const AttentionPlan& plan = job.plan;
  job.teams_per_head = ceil_div(pass.form.teams() * device_of(launch).multiprocessors, plan.heads) + 1;
  const int64_t rows = job.teams_per_head * pass.form.warpgroups * kWarpgroupWarps;
  job.relative_partials = launch.take<float>(plan.heads, rows, plan.table_width());
  return gpu::sum_of_relative_partials(plan, job.relative_partials, rows, gradient);
}

}  // namespace

bool may_take(const AttentionPlan& plan, const Launch& launch) {
  const int64_t longest = std::max(plan.query_tokens, plan.key_tokens);
  const double tiles = plan.is_varlen() ? plan.query_tokens + plan.key_tokens + plan.batch
                                        : static_cast<double>(plan.batch) * (longest / kPanel + 2);
  auto suits = [](int64_t depth) { return depth > 0 && depth % 8 == 0 && depth <= kMostDepth; };
  if (plan.q.dtype == LIGHTOP_FLOAT32 || !suits(plan.depth) || !suits(plan.value_depth) || plan.keys == 0) return false;
  if (!plan.has_small_extents() || tiles * plan.heads >= 1 << 30) return false;
  if (!have_readable_steps(plan.q.dtype, plan.q, plan.k, plan.v, plan.y)) return false;
  const Operand operands[] = {
      Operand::along_queries(plan.q, plan.depth, plan), Operand::along_keys(plan.k, plan.depth, plan),
      Operand::along_keys(plan.v, plan.value_depth, plan), Operand::along_queries(plan.y, plan.value_depth, plan)};
  for (const Operand& operand : operands) {
    if (!operand.can_be_mapped()) return false;
  }
  return has_warpgroups(launch);
}

bool run_forward(const AttentionPlan& plan, Launch& launch) {
  if (!have_readable_steps(plan.q.dtype, plan.bias)) return false;
  PassLaunch pass(Pass::kForward, plan, false, launch);
  pass.route(0, Operand::along_queries(plan.y, plan.value_depth, plan));
  pass.route(1, Operand::along_queries(pass.is_split() ? plan.y : plan.stats, 2, plan));
  if (launch.sizing() || !are_aligned(plan.q, plan.k, plan.v, plan.y, plan.bias)) return false;

  pass.prepare();
  pass.run();
  if (pass.is_split()) enqueue_softmax_merge(pass.job, launch);
  return true;
}

bool run_backward(const AttentionBackwardPlan& plan, const Tensor& grad_relative_bias, Launch& launch) {
  const AttentionGradients& grad = plan.grad;
  if (!have_readable_steps(plan.q.dtype, plan.bias, grad.y, grad.q, grad.k, grad.v)) return false;
  if (!Operand::along_queries(grad.y, plan.value_depth, plan).can_be_mapped()) return false;
  // The kernels fold a soft cap's slope into the probabilities, and so never have the logits' own gradient.
  if (plan.softcap != 0 && (plan.grad_logits || grad_relative_bias)) return false;

  PassLaunch queries(Pass::kQueryGradient, plan, static_cast<bool>(grad_relative_bias), launch);
  PassLaunch keys(Pass::kKeyAndValueGradients, plan, false, launch);
  const int facts_per_head = plan.facts_per_head() / kPanel;
  Facts* facts = launch.take<Facts>(plan.heads, facts_per_head);
  for (Job* job : {&queries.job, &keys.job}) {
    job->grad_y = grad.y, job->facts = facts, job->facts_per_head = facts_per_head;
  }
  queries.route(0, Operand::along_queries(grad.q, plan.depth, plan));
  queries.route(1, Operand::along_queries(plan.grad_logits, plan.keys, plan));
  keys.route(0, Operand::along_keys(grad.k, plan.depth, plan));
  keys.route(1, Operand::along_keys(grad.v, plan.value_depth, plan));
  gpu::BroadcastSum relative{};
  if (grad_relative_bias) relative = route_relative_gradient(queries, grad_relative_bias, launch);
  if (launch.sizing() ||
      !are_aligned(plan.q, plan.k, plan.v, plan.y, plan.bias, grad.y, grad.q, grad.k, grad.v, plan.grad_logits)) {
    return false;
  }

  if (relative.target) fill_zero(relative.source.data, plan.heads * relative.source.head_bytes, launch);
  queries.prepare();
  queries.run();
  if (relative.target) gpu::enqueue_broadcast_sum(relative, launch);
  if (!grad.k && !grad.v) return true;

  keys.prepare();
  if (keys.form.depth <= kMostDepthOfBothGradients) {
    keys.run();
  } else {
    if (grad.k) keys.form.pass = Pass::kKeyGradient, keys.run();
    if (grad.v) keys.form.pass = Pass::kValueGradient, keys.run();
  }
  if (keys.is_split()) enqueue_gradient_merge(keys.job, grad.k, grad.v, launch);
  return true;
}

}  // namespace lightop::attention::hopper
