// A permutation as its kernels see it: a copy from strided to dense memory, cut into tiles.
#pragma once

#include "generated/permute_args.h"
#include "generated/permute_backward_args.h"

namespace lightop::permute {

struct CopyAxis {
  int64_t extent, source_step, target_step;  // in elements
  int tile_extent = 1;

  int64_t tiles() const { return ceil_div(extent, tile_extent); }
};

// Neighbouring axes that stay together are one axis here, and neighbouring bytes are one element, up to 16 of them
// and as far as alignment allows. So nothing depends on the dtype.
struct StridedCopy {
  static constexpr int kMaxAxes = LIGHTOP_MAX_RANK + 1;
  static constexpr int kMaxElementBytes = 16;

  // The tensor must not be empty.
  explicit StridedCopy(const PermuteArgs& args);
  explicit StridedCopy(const PermuteBackwardArgs& args);

  // Grows each tile_extent, so that a tile of at most `capacity` elements has long runs in both tensors.
  // A power of two up to 4 that divides an axis's extent and its tile_extent still does so afterwards.
  void choose_tile(int capacity);
  int64_t tiles() const;

  const char* source;
  char* target;
  int element_bytes;
  int rank = 0;                // at least 1
  CopyAxis axes[kMaxAxes];     // the target's innermost first
  int source_order[kMaxAxes];  // indices of those, the source's innermost first

 private:
  // `source_axes` has the axis of `from` for each axis of `to`.
  void describe(const Tensor& from, const Tensor& to, const int* source_axes);
  void append(int64_t extent, int64_t source_step);
  void widen_elements();
  void grow_tile(const int* order, int wanted_run, int capacity);
};

}  // namespace lightop::permute
