// How the elementwise GPU kernels see their tensors: as rows in which a thread keeps its columns, and with them
// its share of a bias and of that bias's gradient (gpu/column_plan.h).
//
// Dense tensors are cut up again so that every row is a whole number of 16-byte chunks. Without a bias, a row
// is one chunk. With a bias of odd width, a few rows fold into one. What is left over makes a second, tiny piece.
#pragma once

#include <numeric>

#include "gpu/chunk_queue.cuh"
#include "gpu/column_sums.cuh"
#include "gpu/column_walk.cuh"

namespace lightop::elementwise::gpu {

using namespace lightop::gpu;

// Single elements need more blocks to keep memory busy, and fewer registers.
LIGHTOP_HOST_DEVICE constexpr int crowding(int chunk_size) { return chunk_size == 1 ? 2 : 1; }

struct Piece {
  int64_t rows, width;
  Divisor bias_width;     // which divides `width`
  int64_t first_element;  // of the whole tensor
  bool is_recut;
  int blocks;
  int64_t folds = width / bias_width, first_partial_row = 0;

  ColumnPlan plan(int chunk_size) const {
    return plan_columns({1, rows, width}, chunk_size, blocks * crowding(chunk_size));
  }

  Matrix of(const Matrix& whole) const {
    if (!whole || !is_recut) return whole;
    return {whole.data + first_element * float_bytes(whole.dtype), width * float_bytes(whole.dtype), whole.dtype};
  }

  // The whole block must call the next two.

  // Leaves each bias in a plane of the board.
  template <int kSize, int kCount>
  LIGHTOP_DEVICE void load_biases(const Vector* biases, const ColumnWalk& walk,
                                  ColumnBoard<kSize, kCount>& board) const {
    walk.for_each_slab_column([&](int index, int64_t column) {
      RawChunk<1> raws[kCount];
      unrolled<kCount>([&](int i) { raws[i] = biases[i].load_one(bias_width.divide(column).remainder); });
      unrolled<kCount>([&](int i) { board.planes[i][index] = biases[i].value(raws[i]); });
    });
  }

  template <int kSize, int kCount>
  LIGHTOP_DEVICE void leave_partials(const ColumnSum* sums, const Chunk<kSize> (&own)[kCount], const ColumnWalk& walk,
                                     ColumnBoard<kSize, kCount>& board) const {
    board.pin(own);
    walk.for_each_slab_column([&](int index, int64_t column) {
      Chunk<kCount> totals{};
      walk.for_each_level(
          index, [&](int, int place) { unrolled<kCount>([&](int i) { totals[i] += board.planes[i][place]; }); });
      const Divisor::Result fold = bias_width.divide(column);
      const int64_t row = first_partial_row + walk.part * folds + fold.quotient;
      unrolled<kCount>([&](int i) { sums[i].partial(row, fold.remainder, bias_width) = totals[i]; });
    });
  }
};

class Pieces {
 public:
  // Each aims for `blocks` blocks.
  static Pieces as_they_are(int64_t rows, int64_t width, int blocks) {
    return {{rows, width, Divisor(width), 0, false, blocks}, {0, width, Divisor(width)}};
  }
  // `period` is the bias's width, or 1.
  static Pieces folded(int64_t elements, int64_t period, int blocks) {
    // Without a bias a block has little to set up, and over a long run many short ones keep memory busier.
    constexpr int kLongRun = 96, kManyBlocks = 1 << 20;
    if (period == 1 && elements / (kChunkSizes[0] * kColumnThreads) > int64_t{kLongRun} * blocks) blocks = kManyBlocks;
    const int64_t width = std::lcm(period, kChunkSizes[0]), left_over = elements % width;
    return {{elements / width, width, Divisor(period), 0, true, blocks},
            {left_over / period, period, Divisor(period), elements - left_over, true, blocks}};
  }

  int64_t max_partial_rows() const {
    int64_t total = 0;
    for (const Piece& piece : pieces_) {
      if (piece.rows > 0)
        total += piece.folds * most_over_chunk_sizes(piece.width, [&](int size) { return piece.plan(size).parts; });
    }
    return total;
  }

  // enqueue(piece) returns the plan that it used. This returns the number of partial rows that they leave.
  template <class Enqueue>
  int64_t enqueue_each(Enqueue enqueue) const {
    int64_t partial_rows = 0;
    for (Piece piece : pieces_) {
      piece.first_partial_row = partial_rows;
      if (piece.rows > 0) partial_rows += enqueue(piece).parts * piece.folds;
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

}  // namespace lightop::elementwise::gpu
