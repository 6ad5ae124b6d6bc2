// What Hopper's attention kernels are told, and how their host code reaches them.
#pragma once

#include <cuda.h>

#include "attention/gpu/plan.h"
#include "attention/sm90/tiling.h"
#include "runtime/short_divisor.h"

namespace lightop::attention::hopper {

using gpu::AttentionBackwardPlan;
using gpu::AttentionPlan;

// The order of a launch's tasks. A series is one sample's tiles of rows for one head, or for the heads that a tile
// packs. A section is some neighbouring series, whose streamed tensors fit in L2 together. It hands out the longest
// task of each series, then the next longest, so that the shortest are left to even out the end.
//
// Packed samples count as one, whose tiles begin one later for each earlier sample, to leave room for their last tiles.
struct Schedule {
  int tasks, tiles;
  ShortDivisor parts;  // into which each tile's steps are split, where tiles are too few to fill the card
  ShortDivisor section_tiles, section_series, last_section_series;
  unsigned last_section;  // which also has the series that are left over
  bool is_head_major;     // so that the samples find a bias that they share in L2
  ShortDivisor minor;     // the samples then, and otherwise a sample's series

  // A tile of few queries takes them for several heads of a group: its row is (head << row_bits) + query.
  ShortDivisor rows_per_head, series_per_group, group;
  int row_bits, heads_per_tile;

  int* claimed;  // zero at first. Without it the teams take turns, or
  int run;       // if this is not zero, each takes so many tasks in a row
};

// A boolean mask with the rows and columns of one pass, in patches of 64 by 64.
struct PackedMask {
  static constexpr int kPatchesPerWord = 8;
  static constexpr uint8_t kShowsSome = 1, kHidesSome = 2;

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return rows > 0; }
  LIGHTOP_HOST_DEVICE int64_t matrix(int sample, int head) const {
    return int64_t{sample} * sample_step + head * head_step;
  }

  // [matrices, rows, patches_across, 4]: for each lane of a quad, which of its 16 columns are visible.
  uint16_t* visible;
  uint8_t* patches;  // [matrices, patches_down, patches_across]
  int sample_step, head_step;
  int rows, patches_down;  // 1 if all rows are alike
  int patches_across;      // whole words, and one word if all columns are alike
  int across_bits;         // those of a patch's column that then count
};

// Where a pass writes. Split tasks write float32 parts, which are merged afterwards.
struct Result {
  HeadRows rows;
  int64_t part_bytes;
  int width;
};

// A tensor map with the axes (element, row, head, sample, return).
//
// Rows past a sample's end may hold NaN, so they must be out of bounds, and read as zeros. Where only the device knows
// the lengths, every sample's rows are therefore numbered to end at kEndRow, and the sample's coordinate leads to its
// end. kEndRow steps along the last axis then return by kEndRow rows, since addresses wrap round at 2^64.
struct RowMap {
  static constexpr int kEndRow = 1 << 30;

  CUtensorMap map;
  int end_row;                  // 0 if the samples are whole
  int sample_step, token_step;  // of the sample's coordinate
};

struct Job {
  RowMap resident[2], first, second;
  RowMap y_tiles;  // for the query side
  CUtensorMap bias, fact_tiles;
  AttentionPlan plan;
  Schedule schedule;
  PackedMask mask;
  Result results[2];  // y and the stats; grad_q and the logits' gradient; or grad_k and grad_v

  HeadRows grad_y;
  Facts* facts;
  int facts_per_head;
  // [heads, teams_per_head, warps, table_width()]. Each warp sums the relative bias's gradient in a row of its own.
  float* relative_partials;
  int teams_per_head;
};

constexpr int kMostParts = 64;

template <Dtype kDtype>
void enqueue_forward(const Form& form, const Job& job, const Launch& launch);
template <Dtype kDtype>
void enqueue_query_side(const Form& form, const Job& job, const Launch& launch);
template <Dtype kDtype>
void enqueue_key_side(const Form& form, const Job& job, const Launch& launch);

void enqueue_mask_packing(const Job& job, bool is_key_side, int64_t matrices, const Launch& launch);
// These finish the results of split tasks.
void enqueue_softmax_merge(const Job& job, const Launch& launch);
void enqueue_gradient_merge(const Job& job, const HeadRows& grad_k, const HeadRows& grad_v, const Launch& launch);

}  // namespace lightop::attention::hopper
