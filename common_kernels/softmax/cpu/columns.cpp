// Softmax on the CPU over an axis that is not the last, or is very short. softmax/problem.h has the formulas.
//
// Each lane is a softmax of its own. A thread takes a strip of columns through all the keys, and the strip is as
// narrow as it takes for the later sweeps to find it in cache. Where a batch has too few columns to fill a vector,
// several are first laid side by side in a tile.
#include "simd/column_totals.h"
#include "simd/dense.h"
#include "simd/math.h"
#include "softmax/cpu/kernels.h"

namespace lightop::softmax::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

struct Strip {
  int64_t first, count, keys, spacing;

  // Calls body(offset) for each key's part of the strip.
  template <class Body>
  void for_each_key(Body body) const {
    for (int64_t key = 0; key < keys; ++key) body(first + key * spacing);
  }
};

// In backward the input is y.
struct Tensors {
  Dense input, grad_y, output;
};

template <class Body>
void for_each_gathered_strip(const SoftmaxShape& shape, const Tensors& tensors, const Launch& launch, Body body) {
  const int64_t batch_size = shape.keys * shape.columns,
                tile_batches = std::min(kTileWidth / 2 / batch_size, kShortTileWidth / shape.columns);
  for_each_in_parallel(ceil_div(shape.batches, tile_batches), tile_batches * batch_size, launch, [&](int64_t task) {
    const int64_t batches = std::min(tile_batches, shape.batches - task * tile_batches),
                  width = batches * shape.columns;
    const int64_t first = task * tile_batches * batch_size, count = batches * batch_size;
    // Calls move(place in the tensor, place in the tile).
    auto rearrange = [&, keys = shape.keys, columns = shape.columns](auto move) {
      for (int64_t key = 0; key < keys; ++key) {
        for (int64_t column = 0; column < columns; ++column) {
          for (int64_t i = 0; i < batches; ++i)
            move(i * batch_size + key * columns + column, key * width + column * batches + i);
        }
      }
    };
    TileBuffer staging, tiles[3];
    auto gather = [&](const Dense& tensor, float* tile) {
      if (const float* values = tensor.read(first, count, staging.values))
        rearrange([=](int64_t from, int64_t to) { tile[to] = values[from]; });
      return Dense(tile);
    };
    body(Strip{0, width, shape.keys, width}, Tensors{gather(tensors.input, tiles[0].values),
                                                     gather(tensors.grad_y, tiles[1].values), Dense(tiles[2].values)});
    float* result = tensors.output.destination(first, staging.values);
    rearrange([&](int64_t to, int64_t from) { result[to] = tiles[2].values[from]; });
    tensors.output.write(first, count, result);
  });
}

// Calls body(strip, tensors).
template <class Body>
void for_each_strip(const SoftmaxShape& shape, const Tensors& tensors, const Launch& launch, Body body) {
  if (launch.sizing() || shape.keys * shape.columns == 0) return;
  if (shape.columns < 2 * kLanes && shape.keys * shape.columns <= kShortTileWidth)
    return for_each_gathered_strip(shape, tensors, launch, body);
  // Narrower runs would defeat the prefetcher.
  constexpr int64_t kCachedElements = 1 << 16, kNarrowest = 256;
  const int64_t width = std::clamp(kCachedElements / shape.keys / kNarrowest * kNarrowest, kNarrowest, kShortTileWidth);
  const int64_t strips = ceil_div(shape.columns, width);
  for_each_in_parallel(shape.batches * strips, shape.keys * std::min(width, shape.columns), launch, [&](int64_t task) {
    const int64_t column = task % strips * width, first = task / strips * shape.keys * shape.columns + column;
    body(Strip{first, std::min(width, shape.columns - column), shape.keys, shape.columns}, tensors);
  });
}

}  // namespace

void softmax_columns(const SoftmaxArgs& args, const SoftmaxShape& shape, Launch& launch) {
  const Tensors whole{{args.x, launch}, {{}, launch}, {args.y, launch}};
  const bool logarithm = args.logarithm;
  for_each_strip(shape, whole, launch, [&](const Strip& strip, const Tensors& tensors) {
    const Dense &xs = tensors.input, &ys = tensors.output;
    // A float32 result can hold the exponentials until their sum is known.
    const bool keeps_exponentials = !logarithm && ys.is_float32();
    const int64_t count = strip.count;
    ShortTileBuffer buffers[3];
    float *buffer = buffers[0].values, *maxima = buffers[1].values, *factors = buffers[2].values;
    std::fill_n(maxima, round_up(count, kLanes), kLowestMaximum);
    strip.for_each_key([&](int64_t at) {
      const float* x = xs.read(at, count, buffer);
      for_each_step(count, [=](auto s) { s.whole().store(maxima, larger(s.whole().load(maxima), s.load(x))); });
    });

    ColumnTotals totals(round_up(count, kLanes));
    strip.for_each_key([&](int64_t at) {
      const float* x = xs.read(at, count, buffer);
      float *sums = totals.next_row(), *kept = keeps_exponentials ? ys.destination(at, buffer) : nullptr;
      for_each_step(count, [=](auto s) {
        const Vec exponential = Math::exp_of_negative(s.load(x) - s.whole().load(maxima));
        s.whole().store(sums, s.whole().load(sums) + exponential);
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
        const Vec difference = s.load(x) - s.whole().load(maxima);
        s.store(y, logarithm ? difference - s.load(factors) : Math::exp_of_negative(difference) * s.load(factors));
      });
      ys.write(at, count, y);
    });
  });
}

void softmax_columns(const SoftmaxBackwardArgs& args, const SoftmaxShape& shape, Launch& launch) {
  const Tensors whole{{args.y, launch}, {args.grad_y, launch}, {args.grad_x, launch}};
  const bool logarithm = args.logarithm;
  for_each_strip(shape, whole, launch, [&](const Strip& strip, const Tensors& tensors) {
    const Dense &ys = tensors.input, &grad_ys = tensors.grad_y, &grad_xs = tensors.output;
    const int64_t count = strip.count;
    ShortTileBuffer buffers[3];
    ColumnTotals totals(round_up(count, kLanes));
    strip.for_each_key([&](int64_t at) {
      const float *y = ys.read(at, count, buffers[0].values), *g = grad_ys.read(at, count, buffers[1].values);
      float* sums = totals.next_row();
      for_each_step(count, [=](auto s) {
        s.whole().store(sums, s.whole().load(sums) + (logarithm ? s.load(g) : s.load(y) * s.load(g)));
      });
    });
    float* sums = buffers[2].values;
    for (int64_t i = 0; i < round_up(count, kLanes); ++i) sums[i] = totals[i];

    strip.for_each_key([&](int64_t at) {
      const float *y = ys.read(at, count, buffers[0].values), *g = grad_ys.read(at, count, buffers[1].values);
      float* grad_x = grad_xs.destination(at, buffers[0].values);
      for_each_step(count, [=](auto s) {
        s.store(grad_x, logarithm ? s.load(g) - Math::exp_of_negative(s.load(y)) * s.whole().load(sums)
                                  : s.load(y) * (s.load(g) - s.whole().load(sums)));
      });
      grad_xs.write(at, count, grad_x);
    });
  });
}

}  // namespace lightop::softmax::LIGHTOP_ISA
