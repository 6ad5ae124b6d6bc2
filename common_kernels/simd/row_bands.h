// Splits rows into bands for the framework's threads, and sums columns across the bands.
//
// The split depends on the shape alone, so sums have the same order, and the same bits, at any thread count.
#pragma once

#include <algorithm>

#include "runtime/launch.h"
#include "simd/tile.h"

namespace lightop::LIGHTOP_ISA {

class RowBands {
 public:
  static constexpr int64_t kMaxBands = 256;
  static constexpr int64_t kMinElements = 1 << 15;  // less work does not repay waking a thread

  RowBands(int64_t rows, int64_t width, bool keeps_partial_sums = true) : rows_(rows) {
    const int64_t affordable = keeps_partial_sums ? std::max(rows / kRowsPerPartial, kFewBands) : rows;
    const int64_t limit = std::min({rows, kMaxBands, rows * width / kMinElements, affordable});
    // A power of two divides evenly among the usual thread counts.
    while (2 * count_ <= limit) count_ *= 2;
  }

  int64_t count() const { return count_; }
  int64_t begin(int64_t band) const { return rows_ / count_ * band + std::min(band, rows_ % count_); }
  int64_t end(int64_t band) const { return begin(band + 1); }

 private:
  // Each band may have a row of partial sums. Past a few bands, those must stay small beside the tensor.
  static constexpr int64_t kFewBands = 8, kRowsPerPartial = 32;

  int64_t rows_, count_ = 1;
};

// Calls body(item) for each of `count` independent items, which have about `elements` elements each.
template <class Body>
void for_each_in_parallel(int64_t count, int64_t elements, const Launch& launch, Body body) {
  const RowBands bands(count, elements, false);
  launch.parallel_for(bands.count(), [&](int64_t band) {
    for (int64_t item = bands.begin(band); item < bands.end(band); ++item) body(item);
  });
}

template <class Body>
void for_each_tile(int64_t row, int64_t width, Body body) {
  for (int64_t column = 0; column < width; column += kTileWidth) {
    body(Tile{row, column, std::min(kTileWidth, width - column)});
  }
}

// For each row, calls write(row, measure(row, kept, scratch), kept, scratch). `kept` has room for a tile of the row,
// and is left alone between the two calls.
template <class Measure, class Write>
void measure_then_write(int64_t first_row, int64_t end_row, int64_t width, Measure measure, Write write) {
  // A short row is one long chain of dependent steps. Measuring several before using any lets the chains overlap.
  constexpr int64_t kShortRow = 256, kShortRowBatch = 8;
  static_assert(kShortRow * kShortRowBatch <= kTileWidth);
  const int64_t batch = width <= kShortRow ? kShortRowBatch : 1;
  TileBuffer kept, scratch;
  for (int64_t first = first_row; first < end_row; first += batch) {
    const int64_t count = std::min(batch, end_row - first);
    decltype(measure(first, kept.values, scratch.values)) rows[kShortRowBatch];
    for (int64_t i = 0; i < count; ++i) rows[i] = measure(first + i, kept.values + i * kShortRow, scratch.values);
    for (int64_t i = 0; i < count; ++i) write(first + i, rows[i], kept.values + i * kShortRow, scratch.values);
  }
}

// The gradient of a 1-D parameter, which may be absent: each band adds its rows into a partial sum of its own.
class ColumnSum {
 public:
  ColumnSum(const Tensor& output, const RowBands& bands, Launch& launch)
      : output_(output),
        width_(output ? output.size(0) : 0),
        pitch_(round_up(width_, kCacheLineFloats)),
        bands_(bands.count()),
        partials_(launch.take<float>(bands_ * pitch_)) {}

  void clear(int64_t band) const { std::fill_n(partials_ + band * pitch_, width_, 0.f); }
  // Null for an absent output.
  float* partial(int64_t band, const Tile& tile) const {
    return output_ ? partials_ + band * pitch_ + tile.column : nullptr;
  }

  void finish() const {
    for_each_tile(0, width_, [&](const Tile& tile) {
      float* total = partial(0, tile);
      for (int64_t band = 1; band < bands_; ++band) {
        add_to(total, partial(band, tile), tile.count);
      }
      write(output_, tile, total);
    });
  }

 private:
  static constexpr int64_t kCacheLineFloats = 16;

  StridedRows output_;
  int64_t width_, pitch_, bands_;
  float* partials_;
};

// A 1-D parameter as dense float32, converted once for all rows. An absent one holds `neutral`.
class FloatParameter {
 public:
  FloatParameter(const Tensor& parameter, int64_t width, float neutral, Launch& launch, float offset = 0) {
    const StridedRows source(parameter);
    float* copy = is_dense_float32(source) && offset == 0 ? nullptr : launch.take<float>(width);
    if (launch.sizing()) return;
    if (!source) std::fill_n(copy, width, neutral);
    values_ = source ? read(source, Tile{0, 0, width}, copy) : copy;
    if (!source || offset == 0) return;
    std::transform(values_, values_ + width, copy, [=](float value) { return value + offset; });
    values_ = copy;
  }

  const float* at(const Tile& tile) const { return values_ + tile.column; }

 private:
  const float* values_ = nullptr;
};

}  // namespace lightop::LIGHTOP_ISA
