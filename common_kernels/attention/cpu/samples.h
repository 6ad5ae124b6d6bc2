// Where a sample's rows lie on the CPU, and which tiles of its scores there are.
#pragma once

#include "attention/problem.h"

namespace lightop::attention::LIGHTOP_ISA {

constexpr int64_t kSide = 64;  // of a tile of scores, in queries and in keys

struct Range {
  // The `index`th tile's part of an axis.
  static Range of_tile(int64_t index, int64_t extent) {
    return {index * kSide, std::min(kSide, extent - index * kSide)};
  }
  // The indices of the tiles that hold [first, end).
  static Range tiles_of(int64_t first, int64_t end) {
    return {first / kSide, first < end ? ceil_div(end, kSide) - first / kSide : 0};
  }

  int64_t end() const { return first + count; }

  int64_t first, count;
};

// Its queries and keys count from its own first, and rows from a tensor's.
struct Sample {
  Sample(const AttentionProblem& problem, int64_t index)
      : index(index), span(problem.span<int64_t>(index)), band(problem.band(span)) {}

  Range query_rows(Range queries) const { return {span.first_query + queries.first, queries.count}; }
  Range key_rows(Range keys) const { return {span.first_key + keys.first, keys.count}; }
  Range key_tiles_of(Range queries) const {
    return Range::tiles_of(band.first_key(queries.first), band.end_key(queries.end() - 1));
  }
  Range query_tiles_of(Range keys) const {
    return Range::tiles_of(band.first_query(keys.first), band.end_query(keys.end() - 1));
  }

  int64_t index;
  SpanOf<int64_t> span;
  BandOf<int64_t> band;
};

// One tile of one head's scores.
struct Block {
  const Sample& sample;
  int64_t head;
  Range queries, keys;
};

// Whether the band or the boolean mask hides all of it.
bool is_hidden(const AttentionProblem& problem, const Block& block);

// Refuses lengths and starts that are out of range. For packed samples it writes `spans`, and the zeros of `results`.
void prepare_samples(const AttentionProblem& problem, const TokenResults& results);

}  // namespace lightop::attention::LIGHTOP_ISA
