// Softmax of short dense rows on the CPU, with no logits to build. Setting up each row would cost more than its
// arithmetic.
//
// A tile is several whole rows, which are converted in one run. Each pass takes all of them in turn, so that their
// chains of dependent steps overlap.
#include "simd/largest.h"
#include "simd/math.h"
#include "simd/row_bands.h"
#include "softmax/cpu/kernels.h"

namespace lightop::softmax::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

constexpr int64_t kMostTileRows = 16;
static_assert(kMostTileRows * kMostShortKeys + kLanes <= kTileWidth);

StridedRows one_long_row(const Tensor& dense) { return {dense.data(), dense.dtype()}; }

// Calls body(tile, rows) for tiles of one long row.
template <class Body>
void for_each_tile_of_rows(const SoftmaxShape& shape, const Launch& launch, Body body) {
  const RowBands bands(shape.batches, shape.keys, false);
  launch.parallel_for(bands.count(), [&](int64_t band) {
    for (int64_t first = bands.begin(band), end = bands.end(band); first < end; first += kMostTileRows) {
      const int64_t rows = std::min(kMostTileRows, end - first);
      body(Tile{0, first * shape.keys, rows * shape.keys}, rows);
    }
  });
}

// `kept` needs a vector's room to spare: a row's last vector spills into the next, which comes later.
template <bool kLogarithm>
void normalise(const float* x, int64_t rows, int64_t keys, float* kept, float* y) {
  float maxima[kMostTileRows], factors[kMostTileRows];
  for (int64_t row = 0; row < rows; ++row) maxima[row] = largest(x + row * keys, keys, kLowestMaximum);
  for (int64_t row = 0; row < rows; ++row) {
    Vec sum{};
    for_each_step(keys, [&, maximum = maxima[row]](auto s) {
      const Vec difference = s.load(x + row * keys) - maximum, exponential = Math::exp_of_negative(difference);
      sum += s.without_padding(exponential);
      s.whole().store(kept + row * keys, kLogarithm ? difference : exponential);
    });
    factors[row] = sum_of_lanes(sum);
  }
  for (int64_t row = 0; row < rows; ++row) factors[row] = kLogarithm ? std::log(factors[row]) : 1 / factors[row];
  for (int64_t row = 0; row < rows; ++row) {
    for_each_step(keys, [=, factor = factors[row]](auto s) {
      const Vec value = s.load(kept + row * keys);
      s.store(y + row * keys, kLogarithm ? value - factor : value * factor);
    });
  }
}

template <bool kLogarithm>
void differentiate(const float* y, const float* grad_y, int64_t rows, int64_t keys, float scale, float* grad_x) {
  float sums[kMostTileRows];
  for (int64_t row = 0; row < rows; ++row) {
    const float *p = y + row * keys, *g = grad_y + row * keys;
    Vec sum{};
    for_each_step(keys, [&](auto s) { sum += kLogarithm ? s.load(g) : s.load(p) * s.load(g); });
    sums[row] = sum_of_lanes(sum);
  }
  for (int64_t row = 0; row < rows; ++row) {
    const float *p = y + row * keys, *g = grad_y + row * keys, sum = sums[row];
    for_each_step(keys, [=](auto s) {
      const Vec grad = kLogarithm ? s.load(g) - Math::exp_of_negative(s.load(p)) * sum : s.load(p) * (s.load(g) - sum);
      s.store(grad_x + row * keys, grad * scale);
    });
  }
}

}  // namespace

void softmax_short_rows(const SoftmaxArgs& args, const SoftmaxShape& shape, Launch& launch) {
  if (launch.sizing()) return;
  const StridedRows x = one_long_row(args.x), y = one_long_row(args.y);
  for_each_tile_of_rows(shape, launch, [&](const Tile& tile, int64_t rows) {
    TileBuffer given, kept;
    const float* const values = read(x, tile, given.values);
    float* const result = destination(y, tile, given.values);
    (args.logarithm ? normalise<true> : normalise<false>)(values, rows, shape.keys, kept.values, result);
    write(y, tile, result);
  });
}

void softmax_short_rows(const SoftmaxBackwardArgs& args, const SoftmaxShape& shape, Launch& launch) {
  if (launch.sizing()) return;
  const StridedRows y = one_long_row(args.y), grad_y = one_long_row(args.grad_y), grad_x = one_long_row(args.grad_x);
  for_each_tile_of_rows(shape, launch, [&](const Tile& tile, int64_t rows) {
    TileBuffer saved, incoming, scratch;
    float* const result = destination(grad_x, tile, scratch.values);
    (args.logarithm ? differentiate<true> : differentiate<false>)(read(y, tile, saved.values),
                                                                  read(grad_y, tile, incoming.values), rows, shape.keys,
                                                                  args.scale, result);
    write(grad_x, tile, result);
  });
}

}  // namespace lightop::softmax::LIGHTOP_ISA
