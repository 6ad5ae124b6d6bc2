// How the CPU kernels of the channel norms share their work among threads. It depends on the shape alone.
#pragma once

#include "channel_norm/problem.h"
#include "simd/row_bands.h"

namespace lightop::channel_norm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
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

}  // namespace lightop::channel_norm::LIGHTOP_ISA
