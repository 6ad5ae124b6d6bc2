// The plan of one sweep on tensor cores: a wide matrix meets a factor and a narrow matrix. See sm80/sweep.cu.
#pragma once

#include "gpu/matrix.cuh"
#include "lora/problem.h"

namespace lightop::lora::gpu {

using namespace lightop::gpu;

// A block takes a strip of columns and a band of steps of rows. Ranks are padded to whole tiles.
constexpr int kStepRows = 16, kTileRanks = 16, kWarpColumns = 64, kStripWarps = 8;
constexpr int kStripColumns = kStripWarps * kWarpColumns;
// A tile of ranks by a step, and by a strip.
constexpr int kStepSums = kTileRanks * kStepRows, kStripSums = kTileRanks * kStripColumns;

// Sums in the order that threads hold them, in `parts` arrays that are still to be added up.
struct Fragments {
  float* data = nullptr;
  int64_t parts = 0, part_size = 0;
};

struct Split {
  int64_t rows, steps;
  int width, rank, tiles, strips;
  int64_t bands;
  int band_steps;
};

// `sums_rows` is for a sweep that makes a factor's gradient, which is in as many parts as there are bands.
Split split_sweep(int64_t rows, int width, int rank, bool sums_rows, const Launch& launch);

struct Sweep {
  Split split;
  Dtype dtype;
  Strided factor;
  bool has_two_terms;
  Matrix source;  // if absent, zeros
  // The narrow matrix: an earlier sweep's projection, which is also written to `hidden` if there is one, or `hidden`.
  Fragments narrow = {};
  Matrix hidden = {};

  // The results, each of which may be absent.
  Fragments projection = {};  // source * factor^T
  Fragments gradient = {};    // narrow^T * source
  Matrix target = {};         // scale * narrow * factor, plus the source if `adds`. Never with a projection.
  float scale = 1;
  bool adds = false;
  Mask mask = {};  // of the source and the target
};

void enqueue_sweep(const Sweep& sweep, const Launch& launch);

struct FactorGradient {
  Fragments sums;
  Strided result;
  int width;
};

void enqueue_factor_gradients(const FactorGradient& a, const FactorGradient& b, int rank, float scale,
                              const Launch& launch);

}  // namespace lightop::lora::gpu
