// How the CPU kernels of the channel norms walk their tensors, in either order of channel_norm/problem.h.
//
// A strip is the channels that are handled together: one if the order is planar, and a short tile of them if it
// is interleaved. Both kinds offer the same three things, so the arithmetic is written once:
//   spread(buffer, value)       value(channel) for each element of a run
//   for_each_run(range, body)   body(offset, count) over that range of each of the strip's lines
//   sum(range, terms, finish)   adds up terms(offset, count)(step), and calls finish(channel, first, second)
#pragma once

#include "channel_norm/problem.h"
#include "simd/column_totals.h"
#include "simd/row_bands.h"

namespace lightop::LIGHTOP_ISA {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

struct TermPair {
  Vec first, second;
};

class PlanarStrip {
 public:
  PlanarStrip(const ChannelShape& shape, int64_t sample, Range channels, Range)
      : shape_(shape),
        channel_(channels.begin),
        first_((sample * shape.planes * shape.channels + channel_) * shape.plane_size) {}

  static constexpr int64_t kMaxChannels = 1;
  static constexpr int64_t kPivotSample = 256;

  template <class Value>
  auto spread(ShortTileBuffer&, Value value) const {
    return [all = splat(value(channel_))](auto) { return all; };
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

  template <class Terms, class Finish>
  void sum(Range range, Terms terms, Finish finish) const {
    SumPair totals;
    for_each_run(range, [&](int64_t offset, int64_t count) {
      const SumPair run = sum_over_steps(count, [terms_at = terms(offset, count)](auto s, Vec& first, Vec& second) {
        const TermPair pair = terms_at(s);
        first += s.without_padding(pair.first), second += s.without_padding(pair.second);
      });
      totals.first += run.first, totals.second += run.second;
    });
    finish(channel_, totals.first, totals.second);
  }

 private:
  const ChannelShape& shape_;
  int64_t channel_, first_;
};

class InterleavedStrip {
 public:
  // With few channels a run covers several positions, so that it fills its vectors.
  InterleavedStrip(const ChannelShape& shape, int64_t sample, Range channels, Range range)
      : channels_(channels),
        spacing_(shape.channels),
        first_(sample * shape.line_size * shape.channels + channels.begin),
        run_positions_(std::min(ceil_div(kLongRun, shape.channels), range.size())) {}

  static constexpr int64_t kMaxChannels = kShortTileWidth;
  static constexpr int64_t kPivotSample = 32;

  template <class Value>
  auto spread(ShortTileBuffer& buffer, Value value) const {
    const int64_t width = channels_.size();
    for (int64_t i = 0; i < width; ++i) buffer.values[i] = value(channels_.begin + i);
    for (int64_t i = width; i < run_positions_ * width; ++i) buffer.values[i] = buffer.values[i - width];
    return [values = buffer.values](auto s) { return s.load(values); };
  }

  template <class Body>
  void for_each_run(Range range, Body body) const {
    for (int64_t at = range.begin; at < range.end; at += run_positions_) {
      body(first_ + at * spacing_, std::min(run_positions_, range.end - at) * channels_.size());
    }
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
    for (int64_t i = 0; i < width; ++i) {
      SumPair totals;
      for (int64_t at = i; at < run; at += width) totals.first += first_totals[at], totals.second += second_totals[at];
      finish(channels_.begin + i, totals.first, totals.second);
    }
  }

 private:
  static constexpr int64_t kLongRun = kShortTileWidth / 2;

  Range channels_;
  int64_t spacing_, first_, run_positions_;
};

// Some whole groups of one sample, over one part of their lines.
struct Piece {
  int64_t sample;
  Range groups;
  int64_t part;
  Range range;
};

// Runs a kernel's three phases: measure(piece), then merge(sample, group), then apply(piece).
//
// While there are enough pieces for the threads, each is a whole set or sample, and goes through all three
// while it is in cache. Otherwise lines are cut into parts, and the phases take turns.
class Schedule {
 public:
  explicit Schedule(const ChannelShape& shape)
      : shape_(shape),
        piece_groups_(shape.interleaved ? shape.groups : 1),
        units_(shape.is_empty() ? 0 : shape.sets() / piece_groups_),
        parts_(shape.line_size, units_ < kEnoughUnits ? piece_groups_ * shape.group_channels : 0) {}

  int64_t parts() const { return parts_.count(); }

  template <class Measure, class Merge, class Apply>
  void run(const Launch& launch, Measure measure, Merge merge, Apply apply) const {
    auto merge_unit = [&](const Piece& piece) {
      for (int64_t group = piece.groups.begin; group < piece.groups.end; ++group) merge(piece.sample, group);
    };
    auto for_each_piece = [&](auto body) {
      const int64_t elements = piece_groups_ * shape_.group_channels * parts_.end(0);
      for_each_in_parallel(units_ * parts(), elements, launch, [&](int64_t index) { body(piece(index)); });
    };
    if (parts() == 1)
      return for_each_piece([&](const Piece& piece) { measure(piece), merge_unit(piece), apply(piece); });
    for_each_piece(measure);
    for (int64_t unit = 0; unit < units_; ++unit) merge_unit(piece(unit * parts()));
    for_each_piece(apply);
  }

 private:
  static constexpr int64_t kEnoughUnits = 32;

  Piece piece(int64_t index) const {
    const int64_t set = index / parts() * piece_groups_, group = set % shape_.groups, part = index % parts();
    return {set / shape_.groups, {group, group + piece_groups_}, part, {parts_.begin(part), parts_.end(part)}};
  }

  const ChannelShape& shape_;
  int64_t piece_groups_, units_;
  RowBands parts_;
};

template <class Body>
void for_each_strip(const ChannelShape& shape, const Piece& piece, Body body) {
  auto walk = [&](auto* kind) {
    using Strip = std::remove_pointer_t<decltype(kind)>;
    const int64_t end = piece.groups.end * shape.group_channels;
    for (int64_t first = piece.groups.begin * shape.group_channels; first < end; first += Strip::kMaxChannels) {
      body(Strip(shape, piece.sample, {first, std::min(first + Strip::kMaxChannels, end)}, piece.range));
    }
  };
  shape.interleaved ? walk(static_cast<InterleavedStrip*>(nullptr)) : walk(static_cast<PlanarStrip*>(nullptr));
}

}  // namespace lightop::LIGHTOP_ISA
