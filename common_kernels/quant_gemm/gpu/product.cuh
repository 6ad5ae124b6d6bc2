// The one product behind every quantised GEMM on the GPU: rows, sorted by expert, times their expert's weights.
// A dense GEMM has one expert.
//
// Weights are the left operand of the tensor cores, and rows the right. The left is the one that may come from
// registers, where 4-bit weights are expanded, and the right the one that may be narrow, which suits decoding. A tile
// is 128 channels, a slab for each of 8 warps, by a band of 16 to 256 rows. For each 8 rows, a lane has the sums of
// rows 2 * (lane % 4) and the next: first with channel lane / 4 of the slab, and then with the one 8 further on.
// The kernels of a HIP build take the same products and tiles, but share them out in their own ways.
#pragma once

#include "gpu/matrix.cuh"
#include "gpu/sm90/support.h"
#include "quant_gemm/format.h"
#include "quant_gemm/rounding.h"

namespace lightop::quant_gemm::gpu {

using namespace lightop::gpu;

constexpr int kTileSlabs = 8, kTileChannels = kTileSlabs * kSlabChannels;
constexpr int kMultiplyingThreads = kTileSlabs * kWarpSize;
// The first of two named barriers, one for each warpgroup.
constexpr int kEpilogueBarriers = 1, kTurnBarriers = 3;

// The last two have 16-bit floats on both sides, for a gradient. Their steps are as many bytes as int8's.
enum class Form { kW8A8, kW4A8, kW4A8Grouped, kW4Float16, kW4Bfloat16, kFp8, kFloat16, kBfloat16 };

LIGHTOP_HOST_DEVICE constexpr bool has_nibbles(Form form) { return form >= Form::kW4A8 && form <= Form::kW4Bfloat16; }
LIGHTOP_HOST_DEVICE constexpr bool has_records(Form form) { return has_nibbles(form) || form == Form::kFp8; }
// These scale each group's sums, or each step's, into floats. The others sum their whole depth on the tensor cores.
LIGHTOP_HOST_DEVICE constexpr bool scales_groups(Form form) { return has_records(form) && form != Form::kW4A8; }

LIGHTOP_HOST_DEVICE constexpr Dtype row_dtype(Form form) {
  if (form == Form::kW4Float16 || form == Form::kFloat16) return LIGHTOP_FLOAT16;
  if (form == Form::kW4Bfloat16 || form == Form::kBfloat16) return LIGHTOP_BFLOAT16;
  return form == Form::kFp8 ? LIGHTOP_FLOAT8_E4M3FN : LIGHTOP_INT8;
}

// How many swizzled rows one step of a row fills.
LIGHTOP_HOST_DEVICE constexpr int row_planes(Form form) {
  return form == Form::kW4Float16 || form == Form::kW4Bfloat16 ? 2 : 1;
}

// The widest band of 16-bit rows has no registers for a group's own sums. Its scales apply to the weights instead,
// which are so rounded to the rows' dtype.
LIGHTOP_HOST_DEVICE constexpr bool rounds_weights(Form form, int rows) { return row_planes(form) == 2 && rows > 128; }

// Integer sums are unsigned, as CUTLASS has them.
template <Form kForm>
using Sum = std::conditional_t<row_dtype(kForm) == LIGHTOP_INT8, uint32_t, float>;
template <Form kForm>
using Total = std::conditional_t<scales_groups(kForm), float, Sum<kForm>>;

LIGHTOP_DEVICE float as_float(uint32_t sum) { return static_cast<int>(sum); }
LIGHTOP_DEVICE float as_float(float sum) { return sum; }

// Of the FP8 in the low byte. A subnormal, read as if it had a leading 1, is worth less by the second term.
LIGHTOP_DEVICE float fp8_value(uint32_t byte) {
  const float normal = __uint_as_float(((byte & 0x7F) << kFp8DroppedBits) + (kFp8Rebias << 23));
  const float magnitude = fminf(normal, 2 * normal - kSmallestNormalFp8);
  return byte & 0x80 ? -magnitude : magnitude;
}

// A few bands of one expert. All meet one tile of channels before any meets the next, so that its weights are read from
// memory once, and their rows stay in L2.
struct alignas(16) Panel {
  static constexpr int kMostBands = 8;

  // Of all an expert's rows, the panel that has one of their bands.
  LIGHTOP_DEVICE Panel part_with(int band, int band_rows) const {
    const int skipped = band / kMostBands * kMostBands;
    return {expert, first_band + skipped, first_row + skipped * band_rows,
            min(rows - skipped * band_rows, kMostBands * band_rows)};
  }

  int expert, first_band, first_row, rows;
};

struct Tile {
  int expert, first_row, rows, first_channel;
};

struct ByteRows {
  const char* data;
  int64_t pitch;
};

struct Product {
  LIGHTOP_HOST_DEVICE int columns() const { return ceil_div(channels, kTileChannels) - first_column; }

  // Tiles are numbered panel by panel. Past the last there are empty ones.
  LIGHTOP_DEVICE Panel panel_of(uint32_t index, int band_rows) const {
    const int band = index / columns();
    if (band >= bands) return {};
    return panels ? panels[band] : Panel{0, 0, 0, row_count}.part_with(band, band_rows);
  }
  LIGHTOP_DEVICE Tile tile_of(const Panel& panel, int index, int band_rows) const {
    const uint32_t within = index - panel.first_band * columns(), own_bands = ceil_div(panel.rows, band_rows);
    const int column = within / own_bands, skipped = (within - column * own_bands) * band_rows;
    return {panel.expert, panel.first_row + skipped, min(panel.rows - skipped, band_rows),
            (first_column + column) * kTileChannels};
  }

  LIGHTOP_DEVICE int weight_row(const Tile& tile) const { return tile.expert * expert_channels + tile.first_channel; }
  LIGHTOP_DEVICE int weight_step(int step) const { return terms == 1 ? step : step / kFloat32Terms; }
  LIGHTOP_HOST_DEVICE int step_record_bytes() const { return step_groups * record_bytes; }
  LIGHTOP_DEVICE int record_offset(int step) const { return is_grouped ? weight_step(step) * step_record_bytes() : 0; }

  // A float32 is the exact sum of this many bfloat16 terms. Each step of the weights meets each term in turn.
  static constexpr int kFloat32Terms = 3;

  Form form;
  ByteRows rows, weights, records;  // the last by slab
  int row_count, channels, expert_channels, weight_rows;
  int first_column;  // of tiles; another launch has those before it
  int row_bytes, steps, terms = 1;
  bool has_callers_order;  // and not that of gathered 16-bit rows; see Nibbles
  bool may_round_weights;

  // Of the forms that have records.
  bool is_grouped, has_zero_points;
  int step_groups, record_bytes;
  Dtype scale_dtype;

  int bands;
  const Panel* panels;      // by band; absent if there is one expert and it takes every row
  const int* destinations;  // the row of y for each row; likewise
  Vector row_scales, channel_scales, bias;
  int slab_scale_spacing = kSlabChannels;  // in `channel_scales`, where zero points may lie between
  Matrix y;
};

// A stage holds a step of the band's rows, then of the tile's weights, and then of their records. Where only two such
// would fit, a step's second plane of rows has a stage to itself.
template <Form kForm, int kRows>
struct Stage {
  static constexpr int kPlaneBytes = kRows * kTileRowBytes, kSlices = row_planes(kForm) * kTileRowBytes / kSliceBytes;
  static constexpr int kSlabBytes = kSlabChannels * kStepDepth / (has_nibbles(kForm) ? 2 : 1);
  static constexpr int kPlanes = rounds_weights(kForm, kRows) ? 1 : row_planes(kForm);
  static constexpr int kWeights = kPlanes * kPlaneBytes, kRecords = kWeights + kTileSlabs * kSlabBytes;

  LIGHTOP_HOST_DEVICE static int filled_bytes(const Product& p) {
    return kRecords + (has_records(kForm) ? kTileSlabs * p.step_record_bytes() : 0);
  }
  LIGHTOP_HOST_DEVICE static int bytes(const Product& p) { return round_up(filled_bytes(p), kSwizzleBytes); }
  // Before swizzling.
  LIGHTOP_DEVICE static int slice_offset(int slice) {
    constexpr int kPlaneSlices = kTileRowBytes / kSliceBytes;
    return slice / kPlaneSlices * kPlaneBytes + slice % kPlaneSlices * kSliceBytes;
  }
};

}  // namespace lightop::quant_gemm::gpu
