// y = droppath(x * scale) + shift + residual on the GPU, where the scale and the shift may differ between samples.
//
// The samples' columns stand side by side in a column walk. A thread thus keeps one sample's parameters, and the sums
// for their gradients, in registers, and every byte moves once.
#include "elementwise/gpu/pieces.cuh"
#include "elementwise/problem.h"
#include "generated/scale_add_args.h"
#include "generated/scale_add_backward_args.h"

namespace lightop::elementwise::gpu {
namespace {

constexpr int kBlocks = 2;  // on a multiprocessor
constexpr int kAhead = 4;

// A parameter with a row for each sample, or one for all, and any strides.
struct SampleVectors {
  explicit SampleVectors(const Tensor& tensor) {
    if (!tensor) return;
    first = Vector(tensor.data(), tensor.stride(-1), tensor.dtype());
    sample_bytes = tensor.rank() > 1 ? tensor.stride(0) * float_bytes(tensor.dtype()) : 0;
  }

  LIGHTOP_DEVICE RawChunk<1> load_one(int64_t sample, int64_t column) const {
    return first ? load_whole<1>(first.address(column) + sample * sample_bytes, first.dtype) : RawChunk<1>{};
  }

  Vector first;
  int64_t sample_bytes = 0;
};

struct Problem {
  Matrix inputs[2];             // x, and the residual or y's gradient
  Matrix outputs[2];            // y, or the gradients of x and the residual
  SampleVectors parameters[2];  // the scale and the shift
  float scale_offset;
  Masks masks;
  ColumnSum sums[2];  // of the parameters' gradients
};

template <class Build, bool kIsBackward>
__global__ void __launch_bounds__(kColumnThreads, kBlocks* crowding(Build::kSize))
    scale_and_add(const __grid_constant__ Problem p, const __grid_constant__ Piece piece,
                  const __grid_constant__ ColumnPlan plan, const __grid_constant__ QueuePlan queue_plan) {
  constexpr int kSize = Build::kSize, kParameters = kIsBackward ? 1 : 2, kDense = 2;  // the layout of the outputs
  using Values = Chunk<kSize>;
  __shared__ ColumnBoard<kSize, kParameters> board;
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    const Matrix* inputs[] = {&p.inputs[0], &p.inputs[1]};
    const auto strand = walk.strand(Build::spacing(p.inputs[0]), Build::spacing(p.inputs[1]), plan.width);
    ChunkQueue<Build, kAhead, 3, 1 + kIsBackward, !kIsBackward> queue(queue_plan, strand.reversed(kIsBackward), inputs);
    walk.for_each_slab_column([&](int index, int64_t flat_column) {
      const Divisor::Result at = plan.by_width.divide(flat_column);
      RawChunk<1> raws[kParameters];
      unrolled<kParameters>([&](int i) { raws[i] = p.parameters[i].load_one(at.quotient, at.remainder); });
      unrolled<kParameters>([&](int i) { board.planes[i][index] = p.parameters[i].first.value(raws[i]); });
    });
    const float path = p.masks.drops_samples ? p.masks.sample_multiplier(walk.batch, p.masks.dropout.seed()) : 1;
    Values factor = board.chunk(0, walk.lane);
    unrolled<kSize>([&](int i) { factor[i] = (factor[i] + p.scale_offset) * path; });

    if constexpr (kIsBackward) {
      Values totals[2] = {};
      queue.sweep([&](Spot<3> spot, const auto& loaded) {
        const Values x = Build::unpack(p.inputs[0], loaded[0]);
        Values grad = Build::unpack(p.inputs[1], loaded[1]);
        Build::store(p.outputs[1], spot[kDense], grad);
        unrolled<kSize>([&](int i) { totals[0][i] += grad[i] * x[i], totals[1][i] += grad[i]; });
        multiply(grad, factor);
        Build::store(p.outputs[0], spot[kDense], grad);
      });
      multiply(totals[0], filled<kSize>(path));
      unrolled<2>([&](int i) {
        const Values own[1] = {totals[i]};
        if (p.sums[i]) piece.leave_partials(&p.sums[i], own, walk, board);
      });
    } else {
      const Values shift = board.chunk(1, walk.lane);
      queue.sweep([&](Spot<3> spot, const auto& loaded) {
        Values y = Build::unpack(p.inputs[0], loaded[0]);
        unrolled<kSize>([&](int i) { y[i] = y[i] * factor[i] + shift[i]; });
        if (p.inputs[1]) add(y, Build::unpack(p.inputs[1], loaded[1]));
        Build::store(p.outputs[0], spot[kDense], y);
      });
    }
  });
}

// `second` is the residual or y's gradient, and `gradients` are those of the parameters.
template <bool kIsBackward, class Args>
void run(const Args& args, const Tensor& second, const Tensor& shift, const Tensor (&outputs)[2],
         const Tensor (&gradients)[2], Launch& launch) {
  const AsMatrix x(args.x, launch), other(second, launch);
  Problem p{{x.matrix(), other.matrix()},
            {dense_matrix(outputs[0]), dense_matrix(outputs[1])},
            {SampleVectors(args.scale), SampleVectors(shift)},
            args.adds_one ? 1.f : 0.f,
            Masks(args, args.x, launch.context(), /*whole_rows=*/true)};
  const SampleRows shape(args, p.masks);
  // The samples that share a scale fold into its gradient, as the rows of a recut tensor do into a bias's.
  const Piece piece{shape.rows, shape.samples * shape.width, Divisor(args.scale.elements())};
  auto plan_for = [&](int chunk_size) {
    const int blocks = kBlocks * crowding(chunk_size) * device_of(launch).multiprocessors;
    return plan_columns({shape.samples, shape.rows, shape.width}, chunk_size, blocks);
  };
  const int64_t most_parts = most_over_chunk_sizes(shape.width, [&](int size) { return plan_for(size).parts; });
  for (int i = 0; i < 2; ++i) {
    const View flat = View(gradients[i]).flattened();
    p.sums[i] = ColumnSum(flat.tensor(), most_parts * piece.folds, launch);
  }
  if (launch.sizing()) return;

  x.prepare(launch), other.prepare(launch);
  const ColumnPlan plan = plan_for(widest_chunk(shape.width, {p.inputs[0], p.inputs[1], p.outputs[0], p.outputs[1]}));
  const QueuePlan queue(plan.chunk_size, kColumnThreads, second ? 2 : 1, plan.most_steps(), kAhead);
  with_chunk_build(plan.chunk_size, p.inputs[0].dtype, [&](auto build) {
    enqueue<scale_and_add<decltype(build), kIsBackward>>(grid_for(plan, queue.bytes), launch, p, piece, plan, queue);
  });
  finish_column_sums({p.sums[0], p.sums[1]}, plan.parts * piece.folds, piece.bias_width, launch);
}

}  // namespace

void scale_add(const ScaleAddArgs& args, Launch& launch) {
  if (args.x.elements() > 0) run<false>(args, args.residual, args.shift, {args.y, {}}, {{}, {}}, launch);
}

void scale_add_backward(const ScaleAddBackwardArgs& args, Launch& launch) {
  if (args.x.elements() == 0) return fill_zero(args.grad_scale, launch), fill_zero(args.grad_shift, launch);
  run<true>(args, args.grad_y, {}, {args.grad_x, args.grad_residual}, {args.grad_scale, args.grad_shift}, launch);
}

}  // namespace lightop::elementwise::gpu
