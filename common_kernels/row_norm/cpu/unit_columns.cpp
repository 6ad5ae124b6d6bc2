// Scales the columns of matrices to unit length on the CPU. With n = x * rstd,
//   grad_x = rstd * (grad_y - n * sum(grad_y * n)).
//
// A task is a strip of one matrix, narrow enough to be in cache for its second sweep. Each lane has a column, so
// nothing is transposed. Backward measures the lengths again in the sweep that it needs anyway.
#include "generated/unit_columns_args.h"
#include "generated/unit_columns_backward_args.h"
#include "row_norm/problem.h"
#include "simd/row_bands.h"

namespace lightop::row_norm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

constexpr int64_t kStripWidth = 256;

struct alignas(64) StripBuffer {
  float values[kStripWidth];
};

struct Strip {
  int64_t first_row, height, column, count;

  template <class Body>
  void for_each_row(Body body) const {
    for (int64_t row = first_row; row < first_row + height; ++row) body(Tile{row, column, count});
  }
};

template <class Body>
void for_each_strip(const Tensor& x, const Launch& launch, Body body) {
  if (launch.sizing() || x.elements() == 0) return;
  const int64_t height = x.size(-2), width = x.width(), strips = ceil_div(width, kStripWidth);
  for_each_in_parallel(x.rows() / height * strips, height * std::min(width, kStripWidth), launch, [&](int64_t task) {
    const int64_t column = task % strips * kStripWidth;
    body(Strip{task / strips * height, height, column, std::min(kStripWidth, width - column)});
  });
}

void add_products(float* totals, const float* a, const float* b, int64_t count) {
  for_each_step(count, [=](auto s) { s.store(totals, s.load(totals) + s.load(a) * s.load(b)); });
}

// From sums of squares.
void make_rstds(float* values, int64_t count, const Scaling& scaling, float eps) {
  for (int64_t i = 0; i < count; ++i) values[i] = 1 / std::sqrt(scaling.clamped(values[i] + eps));
}

}  // namespace

void unit_columns(const UnitColumnsArgs& args, Launch& launch) {
  const StridedRows xs(args.x), ys(args.y);
  const Scaling scaling(args, 1);
  for_each_strip(args.x, launch, [&](const Strip& strip) {
    StripBuffer buffer, rstds{};
    float* rstd = rstds.values;
    strip.for_each_row([&](const Tile& tile) {
      const float* x = read(xs, tile, buffer.values);
      add_products(rstd, x, x, tile.count);
    });
    make_rstds(rstd, strip.count, scaling, args.eps);
    strip.for_each_row([&](const Tile& tile) {
      const float* x = read(xs, tile, buffer.values);
      float* y = destination(ys, tile, buffer.values);
      for_each_step(tile.count, [=](auto s) { s.store(y, s.load(x) * s.load(rstd)); });
      write(ys, tile, y);
    });
  });
}

void unit_columns_backward(const UnitColumnsBackwardArgs& args, Launch& launch) {
  if (!args.grad_x) return;
  const StridedRows xs(args.x), grad_ys(args.grad_y), grad_xs(args.grad_x);
  const Scaling scaling(args, 1);
  for_each_strip(args.x, launch, [&](const Strip& strip) {
    StripBuffer buffers[2], rstds{}, projections{};
    float *rstd = rstds.values, *projection = projections.values;
    strip.for_each_row([&](const Tile& tile) {
      const float* x = read(xs, tile, buffers[0].values);
      add_products(rstd, x, x, tile.count);
      add_products(projection, x, read(grad_ys, tile, buffers[1].values), tile.count);
    });
    make_rstds(rstd, strip.count, scaling, args.eps);
    for (int64_t i = 0; i < strip.count; ++i) projection[i] = scaling.projection(projection[i] * rstd[i], rstd[i]);
    strip.for_each_row([&](const Tile& tile) {
      const float *x = read(xs, tile, buffers[0].values), *grad_y = read(grad_ys, tile, buffers[1].values);
      float* grad_x = destination(grad_xs, tile, buffers[0].values);
      for_each_step(tile.count, [=](auto s) {
        s.store(grad_x, (s.load(grad_y) - s.load(x) * s.load(rstd) * s.load(projection)) * s.load(rstd));
      });
      write(grad_xs, tile, grad_x);
    });
  });
}

}  // namespace lightop::row_norm::LIGHTOP_ISA
