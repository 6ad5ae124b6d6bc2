// y = act(gate + gate_bias) * (up + up_bias) on the GPU, where all but `gate` may be absent. Backward works the
// activation out again, and sums the biases' gradients in registers.
//
// Every byte moves once, in 16-byte chunks with several in flight (elementwise/pieces.cuh). Each activation and
// its slope together cost one exponential and one reciprocal.
#include "elementwise/pieces.cuh"
#include "elementwise/problem.h"
#include "generated/activation_args.h"
#include "generated/activation_backward_args.h"
#include "gpu/math.cuh"

namespace lightop::gpu {
namespace {

using Choices = std::integer_sequence<int, LIGHTOP_ACT_SILU, LIGHTOP_ACT_GELU, LIGHTOP_ACT_GELU_TANH>;

struct Problem {
  int act;
  Matrix gate, up;
  Matrix y;  // in backward, its gradient
  Vector gate_bias, up_bias;
  Matrix grad_gate, grad_up;
  ColumnSum gate_sum, up_sum;
};

// On a multiprocessor. Four leave a thread 64 registers, of which two biases and their sums would take half.
template <bool kGated, bool kIsBackward>
constexpr int kBlocks = kGated && kIsBackward ? 2 : 4;

template <class Build, bool kGated, bool kIsBackward>
__global__ void __launch_bounds__(kColumnThreads, (kBlocks<kGated, kIsBackward>))
    activate(const __grid_constant__ Problem p, const __grid_constant__ Piece piece,
             const __grid_constant__ ColumnPlan plan) {
  constexpr int kSize = Build::kSize, kInFlight = kGated == kIsBackward ? 4 : 2;
  using Values = Chunk<kSize>;
  struct Loaded {
    typename Build::Raw gate, up, grad_y;
  };
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    const Values gate_bias = piece.load_bias<kSize>(p.gate_bias, walk);
    const Values up_bias = kGated ? piece.load_bias<kSize>(p.up_bias, walk) : Values{};
    auto load = [&](int64_t row) {
      Loaded loaded{Build::load(p.gate, row, walk.column)};
      if (kGated) loaded.up = Build::load(p.up, row, walk.column);
      if (kIsBackward) loaded.grad_y = Build::load(p.y, row, walk.column);
      return loaded;
    };
    auto biased = [](const Matrix& matrix, const typename Build::Raw& raw, const Values& bias) {
      Values values = Build::unpack(matrix, raw);
      add(values, bias);
      return values;
    };

    if constexpr (kIsBackward) {
      Values gate_total{}, up_total{};
      walk.for_each_row<kInFlight, Order::kDescending>(load, [&](int64_t row, const Loaded& loaded) {
        Activated<Values> act = activated(Choices{}, p.act, biased(p.gate, loaded.gate, gate_bias));
        Values grad = Build::unpack(p.y, loaded.grad_y);
        if (kGated) {
          multiply(act.value, grad);
          add(up_total, act.value);
          Build::store(p.grad_up, row, walk.column, act.value);
          multiply(grad, biased(p.up, loaded.up, up_bias));
        }
        multiply(grad, act.slope);
        add(gate_total, grad);
        Build::store(p.grad_gate, row, walk.column, grad);
      });
      piece.leave_partial(p.gate_sum, walk, gate_total);
      if (kGated) piece.leave_partial(p.up_sum, walk, up_total);
    } else {
      walk.for_each_row<kInFlight>(load, [&](int64_t row, const Loaded& loaded) {
        Values y = activated(Choices{}, p.act, biased(p.gate, loaded.gate, gate_bias)).value;
        if (kGated) multiply(y, biased(p.up, loaded.up, up_bias));
        Build::store(p.y, row, walk.column, y);
      });
    }
  });
}

// `result` is y or its gradient.
template <bool kIsBackward, class Args>
void run(const Args& args, const Tensor& result, const Operands& grads, const Operands& sums, Launch& launch) {
  const Operands inputs(args.x, args.gate, args.up, args.packed), biases(args.bias, {}, {}, args.packed);
  const AsMatrix gate(inputs.first.tensor(), launch), up(inputs.second.tensor(), launch), y(result, launch);
  // Halves of a dense output are evenly spaced, so these are never copies.
  const AsMatrix grad_gate(grads.first.tensor(), launch), grad_up(grads.second.tensor(), launch);
  Problem whole{activation_of(args),
                gate.matrix(),
                up.matrix(),
                y.matrix(),
                Vector(biases.first.tensor()),
                Vector(biases.second.tensor()),
                grad_gate.matrix(),
                grad_up.matrix()};

  const int64_t width = result.width();
  const bool dense = have_no_gaps({whole.gate, whole.up, whole.y, whole.grad_gate, whole.grad_up}, width);
  const bool has_bias = args.bias || sums.first.tensor();
  const int blocks =
      (whole.up ? kBlocks<true, kIsBackward> : kBlocks<false, kIsBackward>)*device_of(launch).multiprocessors;
  const Pieces pieces = dense ? Pieces::folded(result.elements(), has_bias ? width : 1, blocks)
                              : Pieces::as_they_are(result.rows(), width, blocks);
  whole.gate_sum = ColumnSum(sums.first.tensor(), pieces.max_partial_rows(), launch);
  whole.up_sum = ColumnSum(sums.second.tensor(), pieces.max_partial_rows(), launch);
  if (launch.sizing()) return;

  for (const AsMatrix* input : {&gate, &up, &y}) input->prepare(launch);
  const int64_t partial_rows = pieces.enqueue_each([&](const Piece& piece) {
    Problem p = whole;
    for (Matrix* matrix : {&p.gate, &p.up, &p.y, &p.grad_gate, &p.grad_up}) *matrix = piece.of(*matrix);
    const ColumnPlan plan = piece.plan(widest_chunk(piece.width, {p.gate, p.up, p.y, p.grad_gate, p.grad_up}));
    with_chunk_build(plan.chunk_size, p.gate.dtype, [&](auto build) {
      using Build = decltype(build);
      if (p.up) return enqueue<activate<Build, true, kIsBackward>>(grid_for(plan), launch, p, piece, plan);
      enqueue<activate<Build, false, kIsBackward>>(grid_for(plan), launch, p, piece, plan);
    });
    return plan;
  });
  finish_column_sums({whole.gate_sum, whole.up_sum}, partial_rows, width, launch);
}

}  // namespace

void activation(const ActivationArgs& args, Launch& launch) {
  const Operands none({}, {}, {}, false);
  if (args.y.elements() > 0) run<false>(args, args.y, none, none, launch);
}

void activation_backward(const ActivationBackwardArgs& args, Launch& launch) {
  if (args.grad_y.elements() == 0) return launch.sizing() ? void() : fill_zero(args.grad_bias, launch);
  const Operands grads(args.grad_x, args.grad_gate, args.grad_up, args.packed),
      sums(args.grad_bias, {}, {}, args.packed);
  run<true>(args, args.grad_y, grads, sums, launch);
}

}  // namespace lightop::gpu
