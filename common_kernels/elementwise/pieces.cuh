// How the elementwise GPU kernels see their tensors: as rows in which a thread keeps its columns, and with them
// its share of a bias and of that bias's gradient (gpu/column_plan.h).
//
// Dense tensors are cut up again so that every row is a whole number of 16-byte chunks. Without a bias, a row
// is one chunk. With a bias of odd width, a few rows fold into one. What is left over makes a second, tiny piece.
#pragma once

#include <numeric>

#include "gpu/chunk_build.cuh"
#include "gpu/column_sums.cuh"
#include "gpu/column_walk.cuh"

namespace lightop::gpu {

struct Piece {
  int64_t rows, width;
  int64_t bias_width;     // which divides `width`
  int64_t first_element;  // of the whole tensor
  bool is_recut;
  int blocks;
  int64_t first_partial_row = 0;

  LIGHTOP_HOST_DEVICE int64_t folds() const { return width / bias_width; }
  ColumnPlan plan(int chunk_size) const { return plan_columns({1, rows, width}, chunk_size, blocks); }

  Matrix of(const Matrix& whole) const {
    if (!whole || !is_recut) return whole;
    return {whole.data + first_element * float_bytes(whole.dtype), width * float_bytes(whole.dtype), whole.dtype};
  }

  template <int kSize>
  LIGHTOP_DEVICE Chunk<kSize> load_bias(const Vector& bias, const ColumnWalk& walk) const {
    Chunk<kSize> values{};
    if (bias && walk.has_columns)
      for_each_column<kSize>(walk, [&](int i, int64_t, int64_t column) { values[i] = bias.at(column); });
    return values;
  }

  // The whole block must call it.
  template <int kSize>
  LIGHTOP_DEVICE void leave_partial(const ColumnSum& sum, const ColumnWalk& walk, const Chunk<kSize>& own) const {
    if (!sum) return;
    const Chunk<kSize> totals = walk.reduce_down(ColumnTotals<kSize>{own}).sums[0];
    if (!walk.is_leader()) return;
    const int64_t first_row = first_partial_row + walk.part * folds();
    for_each_column<kSize>(walk, [&](int i, int64_t fold, int64_t column) {
      sum.partial(first_row + fold, column, bias_width) = totals[i];
    });
  }

 private:
  template <int kSize, class Body>
  LIGHTOP_DEVICE void for_each_column(const ColumnWalk& walk, Body body) const {
    int64_t fold = walk.column < bias_width ? 0 : walk.column / bias_width, column = walk.column - fold * bias_width;
    unrolled<kSize>([&](int i) {
      body(i, fold, column);
      if (++column == bias_width) column = 0, ++fold;
    });
  }
};

class Pieces {
 public:
  // Each aims for `blocks` blocks.
  static Pieces as_they_are(int64_t rows, int64_t width, int blocks) {
    return {{rows, width, width, 0, false, blocks}, {}};
  }
  static Pieces recut(int64_t rows, int64_t width, int blocks) { return {{rows, width, width, 0, true, blocks}, {}}; }
  // `period` is the bias's width, or 1.
  static Pieces folded(int64_t elements, int64_t period, int blocks) {
    const int64_t width = std::lcm(period, kChunkSizes[0]), left_over = elements % width;
    return {{elements / width, width, period, 0, true, blocks},
            {left_over / period, period, period, elements - left_over, true, blocks}};
  }

  int64_t max_partial_rows() const {
    int64_t total = 0;
    for (const Piece& piece : pieces_) {
      if (piece.rows > 0)
        total += piece.folds() * most_over_chunk_sizes(piece.width, [&](int size) { return piece.plan(size).parts; });
    }
    return total;
  }

  // enqueue(piece) returns the plan that it used. This returns the number of partial rows that they leave.
  template <class Enqueue>
  int64_t enqueue_each(Enqueue enqueue) const {
    int64_t partial_rows = 0;
    for (Piece piece : pieces_) {
      piece.first_partial_row = partial_rows;
      if (piece.rows > 0) partial_rows += enqueue(piece).parts * piece.folds();
    }
    return partial_rows;
  }

 private:
  Pieces(Piece first, Piece second) : pieces_{first, second} {}

  Piece pieces_[2];
};

inline bool have_no_gaps(Matrices matrices, int64_t width) {
  return std::all_of(matrices.begin(), matrices.end(),
                     [&](const Matrix& m) { return !m || m.row_bytes == width * float_bytes(m.dtype); });
}

}  // namespace lightop::gpu
