#include "gpu/chunk_build.cuh"
#include "gpu/column_walk.cuh"
#include "softmax/gpu/bias_gradient.cuh"

namespace lightop::softmax::gpu {
namespace {

constexpr int kBlocks = 3;  // on a multiprocessor

// A batch is a row of the bias, and its rows are those of the logits that share it.
template <int kSize>
__global__ void __launch_bounds__(kColumnThreads, kBlocks)
    sum_shared_rows(Matrix grad_logits, const __grid_constant__ BiasRows rows, ColumnSum sum,
                    const __grid_constant__ ColumnPlan plan) {
  using Build = ChunkBuild<LIGHTOP_FLOAT32, kSize>;
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    auto load = [&](Spot<1> spot) {
      const int64_t repeat = spot[0] - walk.column - walk.batch * plan.rows;
      return Build::load(grad_logits, rows.row(walk.batch, repeat) * plan.width + walk.column);
    };
    Chunk<kSize> total{};
    walk.strand(1).for_each<4>(load, [&](Spot<1>, const auto& raw) { add(total, Build::unpack(grad_logits, raw)); });
    total = walk.reduce_down(ColumnTotals<kSize>{total}).sums;
    if (!walk.is_leader()) return;
    if (plan.parts > 1)
      return unrolled<kSize>([&](int i) { sum.partial(walk.part, walk.flat_column + i, plan.columns()) = total[i]; });
    store_some(sum.output.address(0, walk.flat_column), sum.output.dtype, kAllElements<kSize>,
               pack(total, sum.output.dtype));
  });
}

}  // namespace

BiasGradient::BiasGradient(const Tensor& grad_bias, const Tensor& scores, Launch& launch)
    : grad_bias_(grad_bias), rows_(grad_bias, scores) {
  if (!grad_bias || has_zero_gradient(grad_bias, scores)) return;
  const int64_t width = scores.width();
  grad_logits_ = {launch.take<char>(4 * scores.elements()), 4 * width, LIGHTOP_FLOAT32};
  plan_ = plan_columns({rows_.count, rows_.repeats, width}, width % 4 == 0 ? 4 : 1,
                       kBlocks * device_of(launch).multiprocessors);
  const View flat = View(grad_bias).flattened();
  sum_ = ColumnSum(flat.tensor(), plan_.parts > 1 ? plan_.parts : 0, launch);
}

void BiasGradient::finish(const Launch& launch) const {
  if (!grad_logits_) return fill_zero(grad_bias_, launch);
  with_constant<1, 4>(plan_.chunk_size, [&](auto size) {
    enqueue<sum_shared_rows<size()>>(grid_for(plan_), launch, grad_logits_, rows_, sum_, plan_);
  });
  if (plan_.parts > 1) finish_column_sums({sum_}, plan_.parts, plan_.columns(), launch);
}

}  // namespace lightop::softmax::gpu
