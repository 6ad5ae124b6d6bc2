// grad_x = grad_y @ weights on the CPU, for packed weights.
//
// A task has a band of rows and one step of the depth. It expands that step of a few slabs into the first-level cache,
// with a position in each lane, and tiles of sums meet one broadcast gradient of each row after another.
#include "generated/quantized_linear_backward_args.h"
#include "quant_gemm/cpu/four_bit_slab.h"
#include "quant_gemm/cpu/packed_product.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {
namespace {

constexpr int kStepVectors = kStepDepth / kLanes, kPanelChannels = 2 * kSlabChannels;

// Nibbles come out by their number and then by their word, and bytes in order.
using Step = Vec[kStepVectors];

int position_of(const Experts& weights, int place) {
  return weights.bits == 4 ? position_of_nibble(place % kLineWords, place / kLineWords) : place;
}

void expand(const Matrix& matrix, int64_t slab, int64_t step, Step* channels) {
  const Experts& weights = *matrix.experts;
  const int8_t* const values = matrix.values + slab * kSlabChannels * matrix.channel_stride;
  float scales[kStepRuns][kSlabChannels], zeros[kStepRuns][kSlabChannels];
  for (int run = 0; run < kStepRuns; ++run) {
    const int64_t group = weights.group_size ? (step * kStepDepth + run * kRunDepth) / weights.group_size : 0;
    const uint8_t* const record = first_record(matrix, slab) + group * weights.record_bytes();
    for (int v = 0; v < kSlabVectors; ++v)
      WholeStep{v * kLanes}.store(scales[run], scales_of(record, weights.scale_dtype, v));
    const uint8_t* const stored = record + weights.record_bytes() - kSlabChannels;
    for (int c = 0; c < kSlabChannels; ++c) zeros[run][c] = weights.has_zero_points ? stored[c] : kNibbleOffset;
  }
  for (int c = 0; c < kSlabChannels; ++c) {
    if (weights.bits == 8) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(values + c * matrix.channel_stride + step * kStepDepth);
      for (int v = 0; v < kStepVectors; ++v) {
        const Ints codes = load_unsigned_bytes(bytes + v * kLanes);
        const Vec unscaled =
            weights.is_fp8 ? fp8_values((Words)codes) : __builtin_convertvector((codes ^ 128) - 128, Vec);
        channels[c][v] = unscaled * scales[0][c];
      }
      continue;
    }
    Vec scale{}, zero{};
    for (int lane = 0; lane < kLanes; ++lane)
      scale[lane] = scales[lane % kStepRuns][c], zero[lane] = zeros[lane % kStepRuns][c];
    for (int v = 0; v < kStepVectors; ++v) {
      const int64_t line = (step * kSlabChannels + c) * kLineBytes;
      const Words words = WholeStep{line + v * kLanes % kLineWords * 4}.load<Words>(values);
      const Ints nibbles = (Ints)(words >> v * kLanes / kLineWords * 4 & 15);
      channels[c][v] = (__builtin_convertvector(nibbles, Vec) - zero) * scale;
    }
  }
}

struct Panel {
  Step channels[kPanelChannels];
  int count;
};

struct Incoming {
  float values[kPanelChannels];
};

struct ByPosition {
  static constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;

  template <int kRows>
  [[gnu::flatten]] static void multiply(const Panel& panel, const Incoming* rows, Step* totals) {
    for (int first = 0; first < kStepVectors; first += kTileVectors) {
      Vec sums[kRows][kTileVectors] = {};
      for (int c = 0; c < panel.count; ++c) {
        Vec factors[kTileVectors];
        unrolled<kTileVectors>([&](auto v) { factors[v] = panel.channels[c][first + v]; });
        unrolled<kRows>([&](auto r) {
          const Vec value = splat(rows[r].values[c]);
          unrolled<kTileVectors>([&](auto v) { multiply_add(sums[r][v], factors[v], value); });
        });
      }
      unrolled<kRows>([&](auto r) { unrolled<kTileVectors>([&](auto v) { totals[r][first + v] += sums[r][v]; }); });
    }
  }
};

void store_step(const Experts& weights, int64_t step, const Step& sums, const StridedRows& grad_x, int64_t row) {
  const int64_t first = step * kStepDepth;
  float values[kStepDepth];
  for (int place = 0; place < kStepDepth; ++place)
    values[position_of(weights, place)] = sums[place / kLanes][place % kLanes];
  if (!weights.order)
    return write(grad_x, {row, first, std::min<int64_t>(kStepDepth, weights.in_channels - first)}, values);
  for (int at = 0; at < kStepDepth; ++at) {
    const int64_t column = weights.order.data<int32_t>()[first + at];
    if (column >= 0 && column < weights.in_channels) write(grad_x, {row, column, 1}, values + at);
  }
}

void multiply_step(const Matrix& matrix, int64_t step, const StridedRows& grad_y, const StridedRows& grad_x,
                   int64_t first_row, int rows) {
  const Experts& weights = *matrix.experts;
  const RowTiles<ByPosition> tiles(rows);
  Step totals[kBlockRows];
  Incoming incoming[kBlockRows];
  Panel panel;
  std::memset(totals, 0, rows * sizeof totals[0]);
  for (int64_t first = 0; first < weights.out_channels; first += kPanelChannels) {
    panel.count = std::min<int64_t>(kPanelChannels, weights.out_channels - first);
    for (int c = 0; c < panel.count; c += kSlabChannels)
      expand(matrix, (first + c) / kSlabChannels, step, panel.channels + c);
    for (int row = 0; row < rows; ++row) {
      float* const own = incoming[row].values;
      const float* const values = read(grad_y, {first_row + row, first, panel.count}, own);
      if (values != own) std::copy_n(values, panel.count, own);
    }
    tiles.multiply(panel, incoming, totals);
  }
  for (int row = 0; row < rows; ++row) store_step(weights, step, totals[row], grad_x, first_row + row);
}

}  // namespace

void quantized_linear_backward(const QuantizedLinearBackwardArgs& args, Launch& launch) {
  const Experts weights = Experts::of(args);
  weights.require_dense();
  if (launch.sizing() || !args.grad_x || args.grad_x.elements() == 0) return;

  const Matrix matrix = matrix_of(weights, 0);
  const StridedRows grad_y(args.grad_y), grad_x(args.grad_x);
  const int64_t rows = args.grad_y.rows(), bands = ceil_div(rows, kBlockRows);
  // An order may leave a column out, or name it twice, so one thread then takes all of a band's steps.
  if (weights.order) std::memset(grad_x.data, 0, args.grad_x.elements() * float_bytes(grad_x.dtype));
  const int64_t parts = weights.order ? 1 : weights.steps();
  launch.parallel_for(bands * parts, [&](int64_t task) {
    const int64_t first_row = part_begin(rows, bands, task / parts),
                  end_row = part_begin(rows, bands, task / parts + 1);
    for (int64_t step = task % parts; step < weights.steps(); step += parts) {
      multiply_step(matrix, step, grad_y, grad_x, first_row, end_row - first_row);
    }
  });
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
