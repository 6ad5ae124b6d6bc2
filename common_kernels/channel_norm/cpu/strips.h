// How the CPU kernels of the channel norms walk their tensors, in either order of channel_norm/problem.h.
//
// A strip is the channels that are handled together: one long line, a few short ones, or a short tile of
// interleaved channels. All kinds offer the same things, so the arithmetic is written once:
//   spread(buffer, value)       value(line) for each element of a run
//   for_each_run(range, body)   body(offset, count) over that range of each of the strip's lines
//   sweep(count, body)          body(step) over a run, with steps that a Spread can be called with
//   sum(range, terms, finish)   adds up terms(offset, count)(step), and calls finish(line, first, second)
#pragma once

#include "channel_norm/cpu/schedule.h"
#include "simd/column_totals.h"

namespace lightop::channel_norm::LIGHTOP_ISA {

struct Line {
  int64_t channel, set;
};

struct TermPair {
  Vec first, second;
};

template <class TermsAt>
LIGHTOP_INLINE SumPair sum_terms(int64_t count, TermsAt terms_at) {
  return sum_over_steps(count, [=](auto s, Vec& first, Vec& second) {
    const TermPair pair = terms_at(s);
    first += s.without_padding(pair.first), second += s.without_padding(pair.second);
  });
}

class PlanarStrip {
 public:
  PlanarStrip(const ChannelShape& shape, const Piece& piece, Range channels)
      : shape_(shape),
        line_{channels.begin, piece.sample * shape.groups + piece.groups.begin},
        first_((piece.sample * shape.planes * shape.channels + channels.begin) * shape.plane_size) {}

  static int64_t max_channels(const ChannelShape&) { return 1; }
  static constexpr int64_t kPivotSample = 128;

  struct Spread {
    float all;

    template <class Step>
    LIGHTOP_INLINE Vec operator()(Step) const {
      return splat(all);
    }
  };

  template <class Value>
  Spread spread(ShortTileBuffer&, Value value) const {
    return {value(line_)};
  }

  template <class Body>
  void for_each_run(Range range, Body body) const {
    const int64_t size = shape_.plane_size;
    for (int64_t plane = range.begin < size ? 0 : range.begin / size; plane * size < range.end; ++plane) {
      const int64_t start = first_ + plane * shape_.channels * size, end = std::min(range.end - plane * size, size);
      for (int64_t at = std::max<int64_t>(range.begin - plane * size, 0); at < end; at += kShortTileWidth) {
        body(start + at, std::min(kShortTileWidth, end - at));
      }
    }
  }

  template <class Body>
  LIGHTOP_INLINE void sweep(int64_t count, Body body) const {
    for_each_step(count, body);
  }

  template <class Terms, class Finish>
  void sum(Range range, Terms terms, Finish finish) const {
    SumPair totals;
    for_each_run(range, [&](int64_t offset, int64_t count) {
      const SumPair run = sum_terms(count, terms(offset, count));
      totals.first += run.first, totals.second += run.second;
    });
    finish(line_, totals.first, totals.second);
  }

 private:
  const ChannelShape& shape_;
  Line line_;
  int64_t first_;
};

// Whole lines of one group that follow one another in one run, which spares each the cost of setting up.
class ShortLinesStrip {
 public:
  ShortLinesStrip(const ChannelShape& shape, const Piece& piece, Range channels)
      : channels_(channels),
        set_(piece.sample * shape.groups + piece.groups.begin),
        line_size_(shape.line_size),
        first_((piece.sample * shape.channels + channels.begin) * shape.line_size) {}

  static bool suits(const ChannelShape& shape, const Piece& piece) {
    return shape.group_channels > 1 && shape.line_size <= kShortTileWidth / 4 && piece.range.size() == shape.line_size;
  }
  static int64_t max_channels(const ChannelShape& shape) { return kShortTileWidth / shape.line_size; }

  template <class Step>
  struct LineStep : Step {
    int64_t line;
  };
  struct Spread {
    const float* values;

    template <class Step>
    LIGHTOP_INLINE Vec operator()(Step s) const {
      return splat(values[s.line]);
    }
  };

  template <class Value>
  Spread spread(ShortTileBuffer& buffer, Value value) const {
    for (int64_t i = 0; i < channels_.size(); ++i) buffer.values[i] = value(Line{channels_.begin + i, set_});
    return {buffer.values};
  }

  template <class Body>
  void for_each_run(Range, Body body) const {
    body(first_, channels_.size() * line_size_);
  }

  template <class Body>
  LIGHTOP_INLINE void sweep(int64_t, Body body) const {
    for (int64_t i = 0, lines = channels_.size(), size = line_size_; i < lines; ++i) {
      for_each_step(size, in_line(i, size, body));
    }
  }

  template <class Terms, class Finish>
  void sum(Range, Terms terms, Finish finish) const {
    const auto terms_at = terms(first_, channels_.size() * line_size_);
    for (int64_t i = 0; i < channels_.size(); ++i) {
      const SumPair totals = sum_terms(line_size_, in_line(i, line_size_, terms_at));
      finish(Line{channels_.begin + i, set_}, totals.first, totals.second);
    }
  }

 private:
  template <class Body>
  LIGHTOP_INLINE static auto in_line(int64_t line, int64_t size, Body body) {
    return [=](auto s) {
      s.at += line * size;
      return body(LineStep<decltype(s)>{s, line});
    };
  }

  Range channels_;
  int64_t set_, line_size_, first_;
};

class InterleavedStrip {
 public:
  // With few channels a run covers several positions, so that it fills its vectors.
  InterleavedStrip(const ChannelShape& shape, const Piece& piece, Range channels)
      : shape_(shape),
        channels_(channels),
        first_set_(piece.sample * shape.groups + channels.begin / shape.group_channels),
        first_(piece.sample * shape.line_size * shape.channels + channels.begin),
        run_positions_(std::min(ceil_div(kLongRun, shape.channels), piece.range.size())) {}

  static int64_t max_channels(const ChannelShape&) { return kShortTileWidth; }
  static constexpr int64_t kPivotSample = 16;

  struct Spread {
    const float* values;

    template <class Step>
    LIGHTOP_INLINE Vec operator()(Step s) const {
      return s.load(values);
    }
  };

  template <class Value>
  Spread spread(ShortTileBuffer& buffer, Value value) const {
    const int64_t width = channels_.size();
    for_each_line([&](int64_t i, Line line) { buffer.values[i] = value(line); });
    for (int64_t i = 1; i < run_positions_; ++i) std::copy_n(buffer.values, width, buffer.values + i * width);
    return {buffer.values};
  }

  template <class Body>
  void for_each_run(Range range, Body body) const {
    for (int64_t at = range.begin; at < range.end; at += run_positions_) {
      body(first_ + at * shape_.channels, std::min(run_positions_, range.end - at) * channels_.size());
    }
  }

  template <class Body>
  LIGHTOP_INLINE void sweep(int64_t count, Body body) const {
    for_each_step(count, body);
  }

  template <class Terms, class Finish>
  void sum(Range range, Terms terms, Finish finish) const {
    const int64_t width = channels_.size(), run = run_positions_ * width;
    ColumnTotals first_totals(run), second_totals(run);
    for_each_run(range, [&](int64_t offset, int64_t count) {
      float *first = first_totals.next_row(), *second = second_totals.next_row();
      for_each_step(count, [=, terms_at = terms(offset, count)](auto s) {
        const TermPair pair = terms_at(s);
        s.store(first, s.load(first) + pair.first), s.store(second, s.load(second) + pair.second);
      });
    });
    const double *first = first_totals.folded(width), *second = second_totals.folded(width);
    for_each_line([&](int64_t i, Line line) { finish(line, first[i], second[i]); });
  }

 private:
  static constexpr int64_t kLongRun = kShortTileWidth / 2;

  template <class Body>
  LIGHTOP_INLINE void for_each_line(Body body) const {
    // A wide batch norm has few positions to pay for this loop, which vectorises only without the counter below.
    if (shape_.group_channels == 1) {
      const int64_t width = channels_.size(), channel = channels_.begin, set = first_set_;
      for (int64_t i = 0; i < width; ++i) body(i, Line{channel + i, set + i});
      return;
    }
    int64_t set = first_set_, member = channels_.begin % shape_.group_channels;
    for (int64_t i = 0; i < channels_.size(); ++i) {
      body(i, Line{channels_.begin + i, set});
      if (++member == shape_.group_channels) member = 0, ++set;
    }
  }

  const ChannelShape& shape_;
  Range channels_;
  int64_t first_set_, first_, run_positions_;
};

template <class Strip, class Body>
void for_each_strip_of(const ChannelShape& shape, const Piece& piece, Body body) {
  const int64_t end = piece.groups.end * shape.group_channels, width = Strip::max_channels(shape);
  for (int64_t first = piece.groups.begin * shape.group_channels; first < end; first += width) {
    body(Strip(shape, piece, {first, std::min(first + width, end)}));
  }
}

// With kWholeRanges, `body` promises to ask for no range but the piece's.
template <bool kWholeRanges = true, class Body>
void for_each_strip(const ChannelShape& shape, const Piece& piece, Body body) {
  if (shape.interleaved) return for_each_strip_of<InterleavedStrip>(shape, piece, body);
  if constexpr (kWholeRanges) {
    if (ShortLinesStrip::suits(shape, piece)) return for_each_strip_of<ShortLinesStrip>(shape, piece, body);
  }
  for_each_strip_of<PlanarStrip>(shape, piece, body);
}

}  // namespace lightop::channel_norm::LIGHTOP_ISA
