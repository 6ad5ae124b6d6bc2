// How the elementwise CPU kernels walk their tensors.
//
// A span is a short tile of consecutive elements: part of a long row, or several whole short ones, so that
// narrow tensors fill their vectors too. Threads take bands of rows and, of very long rows, strips of columns.
#pragma once

#include "simd/row_bands.h"

namespace lightop::elementwise::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

struct Span : Tile {
  int64_t width, band;

  bool crosses_rows() const { return count > width; }

  // Calls body(tile, at) for the part in each row, which begins `at` elements into the span.
  template <class Body>
  void for_each_row(Body body) const {
    for (int64_t at = 0, next = row; at < count; at += width) body(Tile{next++, column, std::min(count, width)}, at);
  }
};

class Spans {
 public:
  Spans(int64_t rows, int64_t width)
      : rows_(rows),
        width_(width),
        span_rows_(width > 0 && width < kLongRow ? std::min(kShortTileWidth / width, rows) : 1),
        bands_(rows, width) {
    const int64_t wanted = std::min(rows * width / RowBands::kMinElements, RowBands::kMaxBands) / bands_.count();
    strips_ = std::max<int64_t>(std::min(wanted, width / kNarrowestStrip), 1);
  }

  int64_t width() const { return width_; }
  int64_t span_rows() const { return span_rows_; }
  const RowBands& bands() const { return bands_; }

  template <class Body>
  void run(const Launch& launch, Body body) const {
    if (rows_ * width_ == 0) return;
    const int64_t strip_width = round_up(ceil_div(width_, strips_), kShortTileWidth);
    launch.parallel_for(bands_.count() * strips_, [&](int64_t task) {
      const int64_t band = task / strips_, first = task % strips_ * strip_width,
                    end = std::min(first + strip_width, width_);
      for (int64_t row = bands_.begin(band), end_row = bands_.end(band); row < end_row; row += span_rows_) {
        for (int64_t column = first; column < end; column += kShortTileWidth) {
          const int64_t count = std::min(span_rows_, end_row - row) * std::min(kShortTileWidth, end - column);
          body(Span{{row, column, count}, width_, band});
        }
      }
    });
  }

 private:
  static constexpr int64_t kLongRow = 256, kNarrowestStrip = 8 * kShortTileWidth;

  int64_t rows_, width_, span_rows_;
  RowBands bands_;
  int64_t strips_;
};

// The functions of tile.h, for spans.
class SpanTensor {
 public:
  explicit SpanTensor(const Tensor& tensor) : rows_(tensor), dense_(tensor && tensor.is_dense()) {
    if (dense_) rows_ = {tensor.data(), tensor.dtype()};
  }

  explicit operator bool() const { return static_cast<bool>(rows_); }

  // Null for an absent tensor.
  const float* read(const Span& span, ShortTileBuffer& buffer) const {
    if (!rows_) return nullptr;
    if (is_one_run(span)) return LIGHTOP_ISA::read(rows_, run(span), buffer.values);
    span.for_each_row([&](const Tile& tile, int64_t at) {
      const float* values = LIGHTOP_ISA::read(rows_, tile, buffer.values + at);
      if (values != buffer.values + at) std::copy_n(values, tile.count, buffer.values + at);
    });
    return buffer.values;
  }

  float* destination(const Span& span, ShortTileBuffer& buffer) const {
    return is_one_run(span) ? LIGHTOP_ISA::destination(rows_, run(span), buffer.values) : buffer.values;
  }

  void write(const Span& span, const float* values) const {
    if (!rows_ || is_one_run(span)) return LIGHTOP_ISA::write(rows_, run(span), values);
    span.for_each_row([&](const Tile& tile, int64_t at) { LIGHTOP_ISA::write(rows_, tile, values + at); });
  }

 private:
  bool is_one_run(const Span& span) const { return dense_ || !span.crosses_rows(); }
  Tile run(const Span& span) const {
    return dense_ ? Tile{0, span.row * span.width + span.column, span.count} : Tile{span};
  }

  StridedRows rows_;
  bool dense_;
};

// A bias as float32, repeated for each row of a span.
class SpanBias {
 public:
  SpanBias(const Tensor& bias, const Spans& spans, Launch& launch) {
    if (!bias) return;
    const int64_t width = spans.width();
    float* copy = launch.take<float>(spans.span_rows() * width);
    if (launch.sizing() || spans.span_rows() * width == 0) return;
    values_ = read(StridedRows(bias), Tile{0, 0, width}, copy);
    if (spans.span_rows() == 1) return;
    for (int64_t row = values_ == copy; row < spans.span_rows(); ++row) std::copy_n(values_, width, copy + row * width);
    values_ = copy;
  }

  // Null for an absent bias.
  const float* at(const Span& span) const { return values_ ? values_ + span.column : nullptr; }

 private:
  const float* values_ = nullptr;
};

// The gradient of a bias, which may be absent.
class SpanSum {
 public:
  SpanSum(const Tensor& output, const Spans& spans, Launch& launch)
      : present_(output), bands_(spans.bands().count()), sum_(output, spans.bands(), launch) {}

  void clear() const {
    for (int64_t band = 0; band < bands_; ++band) sum_.clear(band);
  }
  void add(const Span& span, const float* values) const {
    if (!present_) return;
    span.for_each_row(
        [&](const Tile& tile, int64_t at) { add_to(sum_.partial(span.band, tile), values + at, tile.count); });
  }
  void finish() const { sum_.finish(); }

 private:
  bool present_;
  int64_t bands_;
  ColumnSum sum_;
};

}  // namespace lightop::elementwise::LIGHTOP_ISA
