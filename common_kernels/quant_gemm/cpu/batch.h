// How the CPU runs a product: a batch of rows at a time, which bounds the workspace and keeps it in cache.
//
// A batch's rows are first stored as the form wants them. Then threads take ranges of channels, each for all the
// batch's blocks, so that their shares are equal however unevenly the rows fall on the experts.
#pragma once

#include "quant_gemm/cpu/kernels.h"
#include "simd/row_bands.h"
#include "simd/tasks.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

constexpr int64_t kBatchRows = 2 * kBlockRows;

// Consecutive rows of a batch that meet the same expert.
struct Block {
  int64_t expert;
  int first_row, rows;
};

struct Batch {
  const Block& block_of(int row) const {
    return *std::partition_point(blocks, blocks + count, [=](const Block& b) { return b.first_row + b.rows <= row; });
  }

  int64_t first = 0;  // its first row's place among all the product's
  int rows = 0, count = 0;
  Block blocks[kBatchRows];
};

// Calls body(batch) for all the rows. They are sorted by expert, and `ends` says where each expert's stop.
template <class Body>
void for_each_batch(const int64_t* ends, int64_t experts, Body body) {
  Batch batch;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int64_t total = ends[expert] - (batch.first + batch.rows), blocks = ceil_div(total, kBlockRows);
    for (int64_t block = 0; block < blocks; ++block) {
      const int rows = part_begin(total, blocks, block + 1) - part_begin(total, blocks, block);
      if (batch.rows + rows > kBatchRows) {
        body(batch);
        batch.first += batch.rows, batch.rows = batch.count = 0;
      }
      batch.blocks[batch.count++] = {expert, batch.rows, rows};
      batch.rows += rows;
    }
  }
  if (batch.rows > 0) body(batch);
}

class BatchProduct {
 public:
  BatchProduct(const Form& form, int64_t all_rows, int64_t channels, int64_t depth, Launch& launch)
      : form_(form),
        channels_(channels),
        depth_(depth),
        row_bytes_(ceil_div(depth, kStepDepth) * form.step_bytes),
        stored_(launch.take<char>(std::min(all_rows, kBatchRows), row_bytes_)) {}

  // `order` is as in format.h, or null.
  template <class Value>
  void store_row(const Batch& batch, int row, const Value* values, int64_t stride, const int32_t* order) const {
    const Block& block = batch.block_of(row);
    char* step = stored_ + block.first_row * row_bytes_ + (row - block.first_row) * form_.step_bytes;
    for (int64_t first = 0; first < depth_; first += kStepDepth, step += block.rows * form_.step_bytes) {
      if (!order && stride == 1 && first + kStepDepth <= depth_) {
        form_.store_step(values + first, step);
        continue;
      }
      Value gathered[kStepDepth];
      for (int at = 0; at < kStepDepth; ++at) {
        const int64_t column = order ? order[first + at] : first + at;
        gathered[at] = column >= 0 && column < depth_ ? values[column * stride] : 0;
      }
      form_.store_step(gathered, step);
    }
  }

  // Calls finish(tile, sums) for each row of the batch and slab of matrix_of(expert). It may overwrite the sums.
  template <class MatrixOf, class Finish>
  void run(const Batch& batch, const Launch& launch, MatrixOf matrix_of, Finish finish) const {
    // In float32 multiply-adds, roughly. Fetching a weight costs as much as one more row.
    const double work =
        static_cast<double>(batch.rows + batch.count) * channels_ * round_up(depth_ + 1, kStepDepth) / 2;
    const int64_t slabs = ceil_div(channels_, kSlabChannels);
    const int64_t parts = task_count(work, slabs), bands = task_count(work / parts, batch.count);
    launch.parallel_for(parts * bands, [&](int64_t task) {
      const int64_t part = task / bands, band = task % bands;
      const int64_t first_slab = part_begin(slabs, parts, part), end_slab = part_begin(slabs, parts, part + 1);
      const Block* end = batch.blocks + part_begin(batch.count, bands, band + 1);
      for (const Block* block = batch.blocks + part_begin(batch.count, bands, band); block < end; ++block) {
        const Matrix matrix = matrix_of(block->expert);
        for (int64_t slab = first_slab; slab < end_slab; ++slab) {
          SlabSums sums;
          form_.multiply(matrix, slab, stored_ + block->first_row * row_bytes_, block->rows, sums);
          const int64_t channel = slab * kSlabChannels, count = std::min<int64_t>(kSlabChannels, channels_ - channel);
          for (int row = 0; row < block->rows; ++row) {
            finish(Tile{block->first_row + row, channel, count}, sums.rows[row]);
          }
        }
      }
    });
  }

 private:
  const Form& form_;
  int64_t channels_, depth_, row_bytes_;
  char* stored_;
};

inline float element_of(const StridedRows& tensor, int64_t row, int64_t column = 0) {
  float buffer;
  return *read(tensor, Tile{row, column, 1}, &buffer);
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
