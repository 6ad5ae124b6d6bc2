// y = act(gate + gate_bias) * (up + up_bias) on the CPU, where all but `gate` may be absent. Backward works
// the activation out again, and sums the biases' gradients while the operands' are still in cache.
#include "elementwise/cpu/activation.h"

#include "elementwise/activations.h"
#include "elementwise/cpu/spans.h"
#include "elementwise/problem.h"
#include "generated/activation_args.h"
#include "generated/activation_backward_args.h"
#include "simd/math.h"

namespace lightop::elementwise::LIGHTOP_ISA {
namespace {

class Operand {
 public:
  Operand(const View& values, const View& bias, const Spans& spans, Launch& launch)
      : values_(values.tensor()), bias_(bias.tensor(), spans, launch) {}

  Biased read(const Span& span, ShortTileBuffer& buffer) const { return {values_.read(span, buffer), bias_.at(span)}; }

 private:
  SpanTensor values_;
  SpanBias bias_;
};

// Calls body(span, gate, up) for each span.
template <class Body>
void for_each_span(const Operands& inputs, const Operands& biases, const Spans& spans, Launch& launch, Body body) {
  const Operand gates(inputs.first, biases.first, spans, launch), ups(inputs.second, biases.second, spans, launch);
  if (launch.sizing()) return;
  spans.run(launch, [&](const Span& span) {
    ShortTileBuffer buffers[2];
    body(span, gates.read(span, buffers[0]), ups.read(span, buffers[1]));
  });
}

// Calls body(step, the activated gate). Only this loop is compiled for each activation.
template <class Body>
void for_each_activated(MlpAct act, float parameter, int64_t count, Biased gate, Body body) {
  with_constant(EveryMlpAct{}, act, [=](auto which) {
    for_each_step(count, [=](auto s) { body(s, mlp_activated<Math, which()>(gate.at(s), parameter)); });
  });
}

}  // namespace

void activate_run(MlpAct act, float parameter, int64_t count, Biased gate, Biased up, float* y) {
  for_each_activated(act, parameter, count, gate,
                     [=](auto s, Activated<Vec> act) { s.store(y, up ? act.value * up.at(s) : act.value); });
}

void activation(const ActivationArgs& args, Launch& launch) {
  const SpanTensor ys(args.y);
  const Spans spans(args.y.rows(), args.y.width());
  const Operands inputs(args, args.x, args.gate, args.up), biases(args, args.bias);
  for_each_span(inputs, biases, spans, launch, [&](const Span& span, Biased gate, Biased up) {
    ShortTileBuffer buffer;
    float* y = ys.destination(span, buffer);
    activate_run(activation_of(args), args.act_param, span.count, gate, up, y);
    ys.write(span, y);
  });
}

void activation_backward(const ActivationBackwardArgs& args, Launch& launch) {
  const Spans spans(args.grad_y.rows(), args.grad_y.width());
  const Operands grads(args, args.grad_x, args.grad_gate, args.grad_up), sums(args, args.grad_bias);
  const SpanTensor grad_ys(args.grad_y), grad_gates(grads.first.tensor()), grad_ups(grads.second.tensor());
  const SpanSum gate_sum(sums.first.tensor(), spans, launch), up_sum(sums.second.tensor(), spans, launch);
  if (!launch.sizing()) gate_sum.clear(), up_sum.clear();

  for_each_span(
      saved_operands(args), Operands(args, args.bias), spans, launch, [&](const Span& span, Biased gate, Biased up) {
        ShortTileBuffer buffers[2];
        const float* grad_y = grad_ys.read(span, buffers[0]);
        float *grad_gate = grad_gates.destination(span, buffers[0]), *grad_up = grad_ups.destination(span, buffers[1]);
        for_each_activated(activation_of(args), args.act_param, span.count, gate, [=](auto s, Activated<Vec> act) {
          const Vec grad = s.load(grad_y);
          if (up) s.store(grad_up, grad * act.value);
          s.store(grad_gate, up ? grad * up.at(s) * act.slope : grad * act.slope);
        });
        gate_sum.add(span, grad_gate), up_sum.add(span, grad_up);
        grad_gates.write(span, grad_gate), grad_ups.write(span, grad_up);
      });
  if (!launch.sizing()) gate_sum.finish(), up_sum.finish();
}

}  // namespace lightop::elementwise::LIGHTOP_ISA
