// How a block moves tiles: it reads one in the source's order, and writes it in the target's, by way of shared memory.
//
// A tile may have any number of axes, so short ones waste no lanes. All tiles are alike, because the last along an
// axis overlaps its neighbour and writes some values again. So a thread works out its offsets once, and tests no
// bounds.
#pragma once

#include "permute/strided_copy.h"
#include "runtime/divisor.h"
#include "runtime/launch.h"

namespace lightop::permute::gpu {

constexpr int kTileThreads = 256;
constexpr int kWordBytes = 4;

// Threads move packs: a word of narrow elements where alignment allows, else one element. In one of the tensors a pack
// may cross from a short, odd innermost axis into the next, as along an image's row of 3-channel pixels.
constexpr int tile_capacity(int element_bytes, int smaller_pack) {
  constexpr int kMaxPacks = 16, kMaxBytes = 64;  // of one thread
  return kTileThreads * std::min(kMaxPacks * smaller_pack, kMaxBytes / element_bytes);
}

// The packs of a tile, in the order of one of the tensors.
struct TileWalk {
  struct Axis {
    uint32_t count, inverse;  // the inverse is 2^32 / count, rounded up
    int shared_step;          // in bytes, like the next
    int64_t step;
  };

  int pack = 1;          // elements
  int element_step = 0;  // in shared memory, where a pack's elements lie apart there
  int packs = 1;
  int rank = 0;
  Axis axes[StridedCopy::kMaxAxes + 1];
};

struct TilePlan {
  // An axis that has several tiles.
  struct Axis {
    Divisor tiles;
    int64_t tile_extent, last_first;
    int64_t source_step, target_step;  // in bytes
  };

  explicit TilePlan(StridedCopy copy);

  const char* source;
  char* target;
  TileWalk read, write;
  bool is_in_target_order;  // in shared memory, which otherwise has the source's
  int shared_bytes;
  bool has_far_offsets = false;  // within a tile: negative, or too far for 32 bits
  int64_t tiles;
  int rank = 0;
  Axis axes[StridedCopy::kMaxAxes];
};

// It reads only the shape of y, which is dense.
void permute(const PermuteArgs& args, Launch& launch);

}  // namespace lightop::permute::gpu
