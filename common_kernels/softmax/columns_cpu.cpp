// Softmax on the CPU over an axis that is not the last. softmax/problem.h has the formulas.
//
// Each lane is a softmax of its own, so nothing is transposed. A thread takes a strip of columns through all
// the keys, and the strip is as narrow as it takes for the later sweeps to find it in cache.
#include "simd/column_totals.h"
#include "simd/dense.h"
#include "simd/math.h"
#include "softmax/cpu.h"

namespace lightop::LIGHTOP_ISA {
namespace {

struct Strip {
  int64_t first, count, keys, spacing;

  // Calls body(offset) for each key's part of the strip.
  template <class Body>
  void for_each_key(Body body) const {
    for (int64_t key = 0; key < keys; ++key) body(first + key * spacing);
  }
};

template <class Body>
void for_each_strip(const SoftmaxShape& shape, const Launch& launch, Body body) {
  // Narrower runs would defeat the prefetcher.
  constexpr int64_t kCachedElements = 1 << 16, kNarrowest = 256;
  if (launch.sizing() || shape.keys == 0) return;
  const int64_t width = std::clamp(kCachedElements / shape.keys / kNarrowest * kNarrowest, kNarrowest, kShortTileWidth);
  const int64_t strips = ceil_div(shape.columns, width);
  for_each_in_parallel(shape.batches * strips, shape.keys * std::min(width, shape.columns), launch, [&](int64_t task) {
    const int64_t column = task % strips * width, first = task / strips * shape.keys * shape.columns + column;
    body(Strip{first, std::min(width, shape.columns - column), shape.keys, shape.columns});
  });
}

}  // namespace

void softmax_columns(const SoftmaxArgs& args, const SoftmaxShape& shape, Launch& launch) {
  const Dense xs(args.x, launch), ys(args.y, launch);
  const bool logarithm = args.logarithm;
  // A float32 result can hold the exponentials until their sum is known.
  const bool keeps_exponentials = !logarithm && args.y.dtype() == LIGHTOP_FLOAT32;
  for_each_strip(shape, launch, [&](const Strip& strip) {
    const int64_t count = strip.count;
    ShortTileBuffer buffers[3];
    float *buffer = buffers[0].values, *maxima = buffers[1].values, *factors = buffers[2].values;
    std::fill_n(maxima, count, kLowestMaximum);
    strip.for_each_key([&](int64_t at) {
      const float* x = xs.read(at, count, buffer);
      for_each_step(count, [=](auto s) { s.store(maxima, larger(s.load(maxima), s.load(x))); });
    });

    ColumnTotals totals(count);
    strip.for_each_key([&](int64_t at) {
      const float* x = xs.read(at, count, buffer);
      float *sums = totals.next_row(), *kept = keeps_exponentials ? ys.destination(at, buffer) : nullptr;
      for_each_step(count, [=](auto s) {
        const Vec exponential = Math::exp(s.load(x) - s.load(maxima));
        s.store(sums, s.load(sums) + exponential);
        if (kept) s.store(kept, exponential);
      });
    });
    for (int64_t i = 0; i < count; ++i) factors[i] = totals[i];
    for (int64_t i = 0; i < count; ++i) factors[i] = logarithm ? std::log(factors[i]) : 1 / factors[i];

    strip.for_each_key([&](int64_t at) {
      float* y = ys.destination(at, buffer);
      if (keeps_exponentials) return for_each_step(count, [=](auto s) { s.store(y, s.load(y) * s.load(factors)); });
      const float* x = xs.read(at, count, buffer);
      for_each_step(count, [=](auto s) {
        const Vec difference = s.load(x) - s.load(maxima);
        s.store(y, logarithm ? difference - s.load(factors) : Math::exp(difference) * s.load(factors));
      });
      ys.write(at, count, y);
    });
  });
}

void softmax_columns(const SoftmaxBackwardArgs& args, const SoftmaxShape& shape, Launch& launch) {
  const Dense ys(args.y, launch), grad_ys(args.grad_y, launch), grad_xs(args.grad_x, launch);
  const bool logarithm = args.logarithm;
  for_each_strip(shape, launch, [&](const Strip& strip) {
    const int64_t count = strip.count;
    ShortTileBuffer buffers[3];
    ColumnTotals totals(count);
    strip.for_each_key([&](int64_t at) {
      const float *y = ys.read(at, count, buffers[0].values), *g = grad_ys.read(at, count, buffers[1].values);
      float* sums = totals.next_row();
      for_each_step(count,
                    [=](auto s) { s.store(sums, s.load(sums) + (logarithm ? s.load(g) : s.load(y) * s.load(g))); });
    });
    float* sums = buffers[2].values;
    for (int64_t i = 0; i < count; ++i) sums[i] = totals[i];

    strip.for_each_key([&](int64_t at) {
      const float *y = ys.read(at, count, buffers[0].values), *g = grad_ys.read(at, count, buffers[1].values);
      float* grad_x = grad_xs.destination(at, buffers[0].values);
      for_each_step(count, [=](auto s) {
        s.store(grad_x,
                logarithm ? s.load(g) - Math::exp(s.load(y)) * s.load(sums) : s.load(y) * (s.load(g) - s.load(sums)));
      });
      grad_xs.write(at, count, grad_x);
    });
  });
}

}  // namespace lightop::LIGHTOP_ISA
