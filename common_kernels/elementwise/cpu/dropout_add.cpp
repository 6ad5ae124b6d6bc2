// y = dropout(x + bias) + residual on the CPU, and droppath. Backward makes the mask again, and sums the
// bias's gradient while x's is still in cache.
#include "elementwise/cpu/spans.h"
#include "elementwise/problem.h"
#include "generated/dropout_add_args.h"
#include "generated/dropout_add_backward_args.h"
#include "simd/dropout.h"

namespace lightop::elementwise::LIGHTOP_ISA {
namespace {

// What each element is multiplied by. Null if nothing is dropped.
const float* multipliers(const Masks& masks, const Span& span, ShortTileBuffer& buffer) {
  if (!masks.dropout.active) return nullptr;
  if (masks.drops_samples) {
    const int64_t sample_size = masks.global.rows_per_sample * span.width, first = span.row * span.width + span.column;
    for (int64_t at = 0, sample = first / sample_size; at < span.count; ++sample) {
      const int64_t end = std::min((sample + 1) * sample_size - first, span.count);
      const float path = masks.sample_multiplier(sample, masks.dropout.seed());
      std::fill(buffer.values + at, buffer.values + end, path);
      at = end;
    }
    return buffer.values;
  }
  auto draw = [&](const Tile& tile, int64_t at) {
    dropout_multipliers(masks.dropout, masks.global.first_element(tile.row) + tile.column, tile.count,
                        buffer.values + at);
  };
  masks.global.is_shard ? span.for_each_row(draw) : draw(span, 0);
  return buffer.values;
}

}  // namespace

void dropout_add(const DropoutAddArgs& args, Launch& launch) {
  const Masks masks(args, args.x, launch.context(), /*whole_rows=*/false);
  const Spans spans(args.x.rows(), args.x.width());
  const SpanBias biases(args.bias, spans, launch);
  if (launch.sizing()) return;

  const SpanTensor xs(args.x), residuals(args.residual), ys(args.y);
  spans.run(launch, [&](const Span& span) {
    ShortTileBuffer buffers[3];
    const float* mask = multipliers(masks, span, buffers[0]);
    const float *x = xs.read(span, buffers[1]), *bias = biases.at(span), *residual = residuals.read(span, buffers[2]);
    float* y = ys.destination(span, buffers[1]);
    for_each_step(span.count, [=](auto s) {
      Vec value = s.load(x);
      if (bias) value += s.load(bias);
      if (mask) value *= s.load(mask);
      s.store(y, residual ? value + s.load(residual) : value);
    });
    ys.write(span, y);
  });
}

void dropout_add_backward(const DropoutAddBackwardArgs& args, Launch& launch) {
  const Masks masks(args, args.grad_y, launch.context(), /*whole_rows=*/false);
  const Spans spans(args.grad_y.rows(), args.grad_y.width());
  const SpanSum grad_bias(args.grad_bias, spans, launch);
  if (launch.sizing() || !(args.grad_x || args.grad_bias || args.grad_residual)) return;

  const SpanTensor grad_ys(args.grad_y), grad_xs(args.grad_x), grad_residuals(args.grad_residual);
  grad_bias.clear();
  spans.run(launch, [&](const Span& span) {
    ShortTileBuffer buffers[2];
    const float *mask = multipliers(masks, span, buffers[0]), *grad_y = grad_ys.read(span, buffers[1]);
    grad_residuals.write(span, grad_y);
    float* grad_x = grad_xs.destination(span, buffers[1]);
    for_each_step(span.count, [=](auto s) { s.store(grad_x, mask ? s.load(grad_y) * s.load(mask) : s.load(grad_y)); });
    grad_bias.add(span, grad_x);
    grad_xs.write(span, grad_x);
  });
  grad_bias.finish();
}

}  // namespace lightop::elementwise::LIGHTOP_ISA
