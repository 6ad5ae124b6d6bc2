// y = act(gate + gate_bias) * (up + up_bias) on the GPU, where all but `gate` may be absent. Backward works the
// activation out again, and sums the biases' gradients in registers.
//
// Every byte moves once, in 16-byte chunks that a queue fetches ahead (elementwise/gpu/pieces.cuh). Each activation and
// its slope together cost one exponential and one reciprocal.
#include "elementwise/gpu/activated.cuh"
#include "elementwise/gpu/pieces.cuh"
#include "elementwise/problem.h"
#include "generated/activation_args.h"
#include "generated/activation_backward_args.h"

namespace lightop::elementwise::gpu {
namespace {

// A kernel carries the code of one of these lists, so the long one costs the usual activations nothing.
using UsualActs = Choices<MlpAct::kSilu, MlpAct::kGelu, MlpAct::kGeluTanh>;
using OtherActs = Choices<MlpAct::kRelu, MlpAct::kQuickGelu, MlpAct::kSquaredRelu, MlpAct::kSigmoid, MlpAct::kLeakyRelu,
                          MlpAct::kHardswish, MlpAct::kMish, MlpAct::kTanh, MlpAct::kRelu6, MlpAct::kSoftrelu,
                          MlpAct::kElu, MlpAct::kSoftcap, MlpAct::kIdentity>;
static_assert(UsualActs::kCount + OtherActs::kCount == EveryMlpAct::kCount);

template <MlpAct... kActs>
bool is_among(Choices<kActs...>, MlpAct act) {
  return ((act == kActs) || ...);
}

// Each array has the gate's, then that of `up`.
struct Problem {
  MlpAct act;
  float act_param;
  Matrix gate, up;
  Matrix y;  // in backward, its gradient
  Vector biases[2];
  Matrix grad_gate, grad_up;
  ColumnSum sums[2];
};

constexpr int kBlocks = 2;  // on a multiprocessor, at 128 registers

LIGHTOP_HOST_DEVICE constexpr int steps_ahead(int inputs) { return 8 / inputs; }

template <class Build, class Acts, bool kGated, bool kIsBackward>
__global__ void __launch_bounds__(kColumnThreads, kBlocks* crowding(Build::kSize))
    activate(const __grid_constant__ Problem p, const __grid_constant__ Piece piece,
             const __grid_constant__ ColumnPlan plan, const __grid_constant__ QueuePlan queue_plan) {
  constexpr int kSize = Build::kSize, kOperands = 1 + kGated, kInputs = kOperands + kIsBackward;
  constexpr int kAhead = steps_ahead(kInputs);
  using Values = Chunk<kSize>;
  __shared__ ColumnBoard<kSize, kOperands> board;
  if (!kIsBackward && is_small_grid()) ptx::let_next_kernel_start();
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    const Matrix* inputs[] = {&p.gate, kGated ? &p.up : &p.y, &p.y};
    // Y's layout follows the operands', and their gradients share the last.
    const Strand<4> strand = walk.strand(Build::spacing(*inputs[0]), Build::spacing(*inputs[1]), Build::spacing(p.y),
                                         Build::spacing(p.grad_gate ? p.grad_gate : p.grad_up));
    ChunkQueue<Build, kAhead, 4, kInputs> queue(queue_plan, strand.reversed(kIsBackward), inputs);
    Values biases[kOperands] = {};
    if (p.biases[0]) {
      piece.load_biases(p.biases, walk, board);
      unrolled<kOperands>([&](int i) { biases[i] = board.chunk(i, walk.lane); });
    }
    auto operand = [&](int i, const auto& loaded) {
      Values values = Build::unpack(*inputs[i], loaded[i]);
      add(values, biases[i]);
      return values;
    };

    Values totals[kOperands] = {};
    queue.sweep([&](Spot<4> spot, const auto& loaded) {
      Activated<Values> act = activated(Acts{}, p.act, operand(0, loaded), p.act_param);
      if constexpr (kIsBackward) {
        Values grad = Build::unpack(p.y, loaded[kOperands]);
        if constexpr (kGated) {
          multiply(act.value, grad);
          add(totals[1], act.value);
          Build::store(p.grad_up, spot[3], act.value);
          multiply(grad, operand(1, loaded));
        }
        multiply(grad, act.slope);
        add(totals[0], grad);
        Build::store(p.grad_gate, spot[3], grad);
      } else {
        if constexpr (kGated) multiply(act.value, operand(1, loaded));
        Build::store(p.y, spot[kOperands], act.value);
      }
    });
    if (kIsBackward && p.sums[0]) piece.leave_partials(p.sums, totals, walk, board);
  });
}

// `result` is y or its gradient.
template <bool kIsBackward, class Args>
void run(const Args& args, const Operands& inputs, const Tensor& result, const Operands& grads, const Operands& sums,
         Launch& launch) {
  const Operands biases(args, args.bias);
  const AsMatrix gate(inputs.first.tensor(), launch), up(inputs.second.tensor(), launch), y(result, launch);
  // Halves of a dense output are evenly spaced, so these are never copies.
  const AsMatrix grad_gate(grads.first.tensor(), launch), grad_up(grads.second.tensor(), launch);
  Problem whole{activation_of(args), args.act_param,  gate.matrix(),
                up.matrix(),         y.matrix(),      {Vector(biases.first.tensor()), Vector(biases.second.tensor())},
                grad_gate.matrix(),  grad_up.matrix()};

  const int64_t width = result.width();
  const bool dense = have_no_gaps({whole.gate, whole.up, whole.y, whole.grad_gate, whole.grad_up}, width);
  const bool has_bias = args.bias || sums.first.tensor();
  const int blocks = kBlocks * device_of(launch).multiprocessors;
  const Pieces pieces = dense ? Pieces::folded(result.elements(), has_bias ? width : 1, blocks)
                              : Pieces::as_they_are(result.rows(), width, blocks);
  whole.sums[0] = ColumnSum(sums.first.tensor(), pieces.max_partial_rows(), launch);
  whole.sums[1] = ColumnSum(sums.second.tensor(), pieces.max_partial_rows(), launch);
  if (launch.sizing()) return;

  for (const AsMatrix* input : {&gate, &up, &y}) input->prepare(launch);
  const int64_t partial_rows = pieces.enqueue_each([&](const Piece& piece) {
    Problem p = whole;
    for (Matrix* matrix : {&p.gate, &p.up, &p.y, &p.grad_gate, &p.grad_up}) *matrix = piece.of(*matrix);
    const Matrices matrices = {p.gate, p.up, p.y, p.grad_gate, p.grad_up};
    const ColumnPlan plan = piece.plan(widest_chunk(piece.width, matrices));
    const int tensors = (p.up ? 2 : 1) + kIsBackward;
    const QueuePlan queue(plan.chunk_size, kColumnThreads, tensors, plan.most_steps(), steps_ahead(tensors));
    const Grid grid = grid_for(plan, queue.bytes);
    auto enqueue_build = [&](auto build, auto acts, auto gated) {
      enqueue<activate<decltype(build), decltype(acts), decltype(gated)::value, kIsBackward>>(grid, launch, p, piece,
                                                                                              plan, queue);
    };
    auto enqueue_acts = [&](auto acts) {
      with_chunk_build(plan.chunk_size, p.gate.dtype, [&](auto build) {
        p.up ? enqueue_build(build, acts, std::true_type{}) : enqueue_build(build, acts, std::false_type{});
      });
    };
    if (!is_among(UsualActs{}, p.act)) {
      enqueue_acts(OtherActs{});
    } else if (plan.chunk_size == 1 && p.up) {
      // Halves of an odd width move a whole tensor this way, so single elements are worth a build for each dtype.
      with_uniform_dtype(matrices,
                         [&](auto dtype) { enqueue_build(ChunkBuild<dtype(), 1>{}, UsualActs{}, std::true_type{}); });
    } else {
      enqueue_acts(UsualActs{});
    }
    return plan;
  });
  finish_column_sums({whole.sums[0], whole.sums[1]}, partial_rows, width, launch);
}

}  // namespace

void activation(const ActivationArgs& args, Launch& launch) {
  const Operands inputs(args, args.x, args.gate, args.up), none(args, {});
  if (args.y.elements() > 0) run<false>(args, inputs, args.y, none, none, launch);
}

void activation_backward(const ActivationBackwardArgs& args, Launch& launch) {
  if (args.grad_y.elements() == 0) return fill_zero(args.grad_bias, launch);
  const Operands grads(args, args.grad_x, args.grad_gate, args.grad_up), sums(args, args.grad_bias);
  run<true>(args, saved_operands(args), args.grad_y, grads, sums, launch);
}

}  // namespace lightop::elementwise::gpu
