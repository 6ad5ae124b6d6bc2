// y = act(gate + gate_bias) * (up + up_bias) on the CPU, where all but `gate` may be absent. Backward works
// the activation out again, and sums the biases' gradients while the operands' are still in cache.
#include "elementwise/cpu/spans.h"
#include "elementwise/problem.h"
#include "generated/activation_args.h"
#include "generated/activation_backward_args.h"
#include "simd/math.h"

namespace lightop::elementwise::LIGHTOP_ISA {
namespace {

// One operand within a span.
struct Biased {
  const float *values, *bias;

  explicit operator bool() const { return values != nullptr; }
  template <class Step>
  LIGHTOP_INLINE Vec at(Step s) const {
    return bias ? s.load(values) + s.load(bias) : s.load(values);
  }
};

class Operand {
 public:
  Operand(const View& values, const View& bias, const Spans& spans, Launch& launch)
      : values_(values.tensor()), bias_(bias.tensor(), spans, launch) {}

  Biased read(const Span& span, ShortTileBuffer& buffer) const { return {values_.read(span, buffer), bias_.at(span)}; }

 private:
  SpanTensor values_;
  SpanBias bias_;
};

// Calls body(span, which, gate, up) for each span, with the activation as a constant.
template <class Args, class Body>
void for_each_span(const Args& args, const Spans& spans, Launch& launch, Body body) {
  const Operands inputs(args.x, args.gate, args.up, args.packed), biases(args.bias, {}, {}, args.packed);
  const Operand gates(inputs.first, biases.first, spans, launch), ups(inputs.second, biases.second, spans, launch);
  if (launch.sizing()) return;
  with_constant<Act::kSilu, Act::kGelu, Act::kGeluTanh>(activation_of(args), [&](auto which) {
    spans.run(launch, [&](const Span& span) {
      ShortTileBuffer buffers[2];
      body(span, which, gates.read(span, buffers[0]), ups.read(span, buffers[1]));
    });
  });
}

}  // namespace

void activation(const ActivationArgs& args, Launch& launch) {
  const SpanTensor ys(args.y);
  for_each_span(args, Spans(args.y.rows(), args.y.width()), launch,
                [&](const Span& span, auto which, Biased gate, Biased up) {
                  ShortTileBuffer buffer;
                  float* y = ys.destination(span, buffer);
                  for_each_step(span.count, [=](auto s) {
                    const Vec value = activated<which()>(gate.at(s)).value;
                    s.store(y, up ? value * up.at(s) : value);
                  });
                  ys.write(span, y);
                });
}

void activation_backward(const ActivationBackwardArgs& args, Launch& launch) {
  const Spans spans(args.grad_y.rows(), args.grad_y.width());
  const Operands grads(args.grad_x, args.grad_gate, args.grad_up, args.packed),
      sums(args.grad_bias, {}, {}, args.packed);
  const SpanTensor grad_ys(args.grad_y), grad_gates(grads.first.tensor()), grad_ups(grads.second.tensor());
  const SpanSum gate_sum(sums.first.tensor(), spans, launch), up_sum(sums.second.tensor(), spans, launch);
  if (!launch.sizing()) gate_sum.clear(), up_sum.clear();

  for_each_span(args, spans, launch, [&](const Span& span, auto which, Biased gate, Biased up) {
    ShortTileBuffer buffers[2];
    const float* grad_y = grad_ys.read(span, buffers[0]);
    float *grad_gate = grad_gates.destination(span, buffers[0]), *grad_up = grad_ups.destination(span, buffers[1]);
    for_each_step(span.count, [=](auto s) {
      const auto [value, slope] = activated<which()>(gate.at(s));
      const Vec grad = s.load(grad_y);
      if (up) s.store(grad_up, grad * value);
      s.store(grad_gate, up ? grad * up.at(s) * slope : grad * slope);
    });
    gate_sum.add(span, grad_gate), up_sum.add(span, grad_up);
    grad_gates.write(span, grad_gate), grad_ups.write(span, grad_up);
  });
  if (!launch.sizing()) gate_sum.finish(), up_sum.finish();
}

}  // namespace lightop::elementwise::LIGHTOP_ISA
