// What an epilogue gets: a strip of the product, finished and rounded to the operands' dtype, in shared memory.
//
// An epilogue is a functor that 32 lanes call with a strip. It may begin its own loads, then calls await(), and reads
// the strip in chunks. Each kernel has its own type of strip, with these members beside those of StripPlace:
//
//   kIsFast                              whether code for special cases would pay
//   dtype()                              of the chunks, and of all that is loaded and stored
//   await()                              once, before the first staged()
//   staged(row, chunk)                   a RawChunk<kChunk>
//   load(address, exists, elements)      from global memory, or zeros unless the chunk exists
//   store<reuse>(address, exists, elements, raw)
//
// Hopper's kernel moves only whole, aligned chunks, and runs only if the epilogue's moves_whole_chunks() allows it.
//
// With a paired B, the first half of a strip's columns are B's and the second half its pair's, so a strip advances
// through each by half its width.
#pragma once

#include "gemm/product.h"
#include "gpu/chunk.cuh"

namespace lightop::gemm::gpu {

using namespace lightop::gpu;

constexpr int kChunk = 8, kStripRows = 32, kStripChunks = 32, kStripColumns = kStripChunks * kChunk;

// Of what is stored. That which is read late is the first to leave L2.
enum class Reuse { kSoon, kLate };

// It has at least one row. The staged rows after its last hold zeros if the product is dense and has no bias.
struct StripPlace : Tiling::Tile {
  int lane;  // from 0 to 31
};

LIGHTOP_DEVICE float element(const MatrixView& matrix, int64_t row, int64_t column, int64_t group) {
  return unpack(load_whole<1>(matrix.address(row, column, group), matrix.dtype), matrix.dtype)[0];
}

// A strip's columns, with those of a paired B counted in.
LIGHTOP_HOST_DEVICE int64_t strips_across(int64_t columns, bool is_paired) {
  return ceil_div(columns, is_paired ? kStripColumns / 2 : kStripColumns);
}

}  // namespace lightop::gemm::gpu
