// LoRA's update on the CPU. A band of rows goes in tiles of 16 rows by 256 columns, which are made float32 once and
// stay in the first-level cache for all their products. The factors are packed once a call, with zeros up to whole
// vectors.
#include "lora/problem.h"
#include "simd/dropout.h"
#include "simd/registers.h"
#include "simd/row_bands.h"

namespace lightop::lora::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

constexpr int kTileRows = 16, kTileColumns = 256;
constexpr int kWideVectors = kLanes == 16 ? 4 : 2, kWideColumns = kWideVectors * kLanes;

// Float32, with dense rows.
struct Panel {
  float* row(int64_t index) const { return data + index * pitch; }
  Panel from(int64_t first_row, int64_t first_column) const { return {row(first_row) + first_column, pitch}; }

  float* data;
  int64_t pitch;
};

// The left operand, whose elements are broadcast, so that it may lie either way round.
struct Scalars {
  static Scalars of(Panel panel) { return {panel.data, panel.pitch, 1}; }
  static Scalars transposed(Panel panel) { return {panel.data, 1, panel.pitch}; }

  const float* data;
  int64_t row_stride, depth_stride;
};

// sums += left * right. `rows` and `columns` are rounded up to the block of sums that stays in registers.
template <int kRows, int kVectors>
void multiply_blocks(Scalars left, Panel right, Panel sums, int64_t rows, int64_t columns, int64_t depth) {
  for (int64_t column = 0; column < columns; column += kVectors * kLanes) {
    for (int64_t row = 0; row < rows; row += kRows) {
      Vec block[kRows][kVectors] = {};
      const float *scalars = left.data + row * left.row_stride, *vectors = right.data + column;
      for (int64_t step = 0; step < depth; ++step, scalars += left.depth_stride, vectors += right.pitch) {
        Vec across[kVectors];
        unrolled<kVectors>([&](auto j) { across[j] = WholeStep{j * kLanes}.load(vectors); });
        unrolled<kRows>([&](auto i) {
          const Vec down = splat(scalars[i * left.row_stride]);
          unrolled<kVectors>([&](auto j) { multiply_add(block[i][j], down, across[j]); });
        });
      }
      unrolled<kRows>([&](auto i) {
        unrolled<kVectors>([&](auto j) {
          const WholeStep at{column + j * kLanes};
          at.store(sums.row(row + i), at.load(sums.row(row + i)) + block[i][j]);
        });
      });
    }
  }
}

// What a sweep does with some rows. Each part may be absent.
struct Step {
  const StridedRows* source = nullptr;
  const Mask* mask = nullptr;           // of the source and the target
  Panel projected{};                    // gains source * factor^T
  Panel narrow{};                       // the factor's gradient gains narrow^T * source
  const StridedRows* target = nullptr;  // becomes scale * narrow * factor, plus the source if `adds`
  float scale = 1;
  bool adds = false;
};

const StridedRows* if_present(const StridedRows& tensor) { return tensor ? &tensor : nullptr; }

// One side of the update: x with a, or y with b.
class Sweep {
 public:
  enum Jobs { kProjects = 1, kExpands = 2 };

  Sweep(const Strided& factor, const Strided& gradient, int64_t rank, int64_t width, int jobs, int64_t bands,
        Launch& launch)
      : factor_(factor),
        gradient_(gradient),
        rank_(rank),
        width_(width),
        bands_(bands),
        rank_pitch_(round_up(rank, kLanes)),
        width_pitch_(round_up(width, kWideColumns) + kLanes),  // no power of two, for the cache's sake
        by_column_{launch.take<float>(jobs & kProjects ? width : 0, rank_pitch_), rank_pitch_},
        by_rank_{launch.take<float>(jobs ? rank : 0, width_pitch_), width_pitch_},
        partials_{launch.take<float>(gradient ? bands : 0, rank_pitch_, width_pitch_), width_pitch_} {
    if (jobs && !launch.sizing()) pack(jobs & kProjects);
  }

  void clear(int64_t band) const {
    if (gradient_) std::fill_n(partials_.row(band * rank_pitch_), rank_pitch_ * width_pitch_, 0.f);
  }

  void run(int64_t band, int64_t first, int64_t rows, const Step& step) const {
    alignas(64) float values[kTileRows * kTileColumns], results[kTileRows * kTileColumns];
    alignas(64) float multipliers[kTileRows * kTileColumns];
    const Panel tile{values, kTileColumns}, expanded{results, kTileColumns}, kept{multipliers, kTileColumns};
    const bool drops = step.mask && *step.mask, adds = step.adds;
    const float scale = step.scale;
    for (int64_t column = 0; column < width_; column += kTileColumns) {
      const int64_t count = std::min<int64_t>(kTileColumns, width_ - column);
      if (rows < kTileRows || count < kTileColumns) std::fill_n(values, kTileRows * kTileColumns, 0.f);
      for (int64_t row = 0; row < rows; ++row) {
        float *own = tile.row(row), *mask = kept.row(row);
        if (drops) dropout_multipliers(step.mask->dropout, step.mask->first_element(first + row) + column, count, mask);
        if (!step.source) continue;
        const float* given = read(*step.source, {first + row, column, count}, own);
        if (given == own && !drops) continue;
        for_each_step(count, [=](auto s) { s.store(own, drops ? s.load(given) * s.load(mask) : s.load(given)); });
      }
      if (step.projected.data) {
        multiply_blocks<8, 1>(Scalars::of(tile), by_column_.from(column, 0), step.projected, rows, rank_, count);
      }
      if (gradient_) {
        const Panel sums = partials_.from(band * rank_pitch_, column);
        multiply_blocks<4, kWideVectors>(Scalars::transposed(step.narrow), tile, sums, rank_, count, rows);
      }
      if (!step.target) continue;
      std::fill_n(results, round_up(rows, 4) * kTileColumns, 0.f);
      multiply_blocks<4, kWideVectors>(Scalars::of(step.narrow), by_rank_.from(0, column), expanded, rows, count,
                                       rank_);
      for (int64_t row = 0; row < rows; ++row) {
        const Tile place{first + row, column, count};
        const float *sums = expanded.row(row), *addend = tile.row(row), *mask = kept.row(row);
        float* result = destination(*step.target, place, expanded.row(row));
        for_each_step(count, [=](auto s) {
          const Vec update = s.load(sums) * scale;
          s.store(result, adds ? update + s.load(addend) : drops ? update * s.load(mask) : update);
        });
        write(*step.target, place, result);
      }
    }
  }

  void finish(float scale) const {
    for (int64_t rank = 0; gradient_ && rank < rank_; ++rank) {
      float* total = partials_.row(rank);
      for (int64_t band = 1; band < bands_; ++band) add_to(total, partials_.row(band * rank_pitch_ + rank), width_);
      for_each_step(width_, [=](auto s) { s.store(total, s.load(total) * scale); });
      if (gradient_.column_stride == 1) write({gradient_.address(rank, 0), gradient_.dtype}, {0, 0, width_}, total);
    }
    if (!gradient_ || gradient_.column_stride == 1) return;
    for (int64_t column = 0; column < width_; ++column) {
      for_each_tile(0, rank_, [&](const Tile& ranks) {
        TileBuffer buffer;
        for (int64_t i = 0; i < ranks.count; ++i) buffer.values[i] = partials_.row(ranks.column + i)[column];
        write({gradient_.address(0, column), gradient_.dtype}, ranks, buffer.values);
      });
    }
  }

 private:
  void pack(bool transposes) const {
    if (transposes) std::fill_n(by_column_.data, width_ * rank_pitch_, 0.f);
    for (int64_t rank = 0; rank < rank_ && width_ > 0; ++rank) {
      StridedRows source(factor_.address(rank, 0), factor_.dtype);
      source.column_stride = factor_.column_stride;
      float* packed = by_rank_.row(rank);
      if (const float* given = read(source, {0, 0, width_}, packed); given != packed)
        std::copy_n(given, width_, packed);
      std::fill(packed + width_, packed + width_pitch_, 0.f);
      for (int64_t column = 0; transposes && column < width_; ++column) by_column_.row(column)[rank] = packed[column];
    }
  }

  Strided factor_, gradient_;
  int64_t rank_, width_, bands_, rank_pitch_, width_pitch_;
  Panel by_column_, by_rank_, partials_;
};

// Splits the rows among the threads, and gives each band two narrow tiles.
class Bands {
 public:
  Bands(const Tensor& x, int64_t rank, int64_t outs, bool keeps_sums, Launch& launch)
      : rows_(x.width() + outs + rank > 0 ? x.rows() : 0),
        unit_(keeps_sums ? kRowsPerPartialSum : kTileRows),
        bands_(ceil_div(rows_, unit_), unit_ * std::min(x.width() + outs, RowBands::kMinElements), keeps_sums),
        pitch_(round_up(rank, kLanes)),
        tiles_(launch.take<float>(bands_.count(), 2 * kTileRows, pitch_)) {}

  int64_t count() const { return bands_.count(); }

  // Calls body(first row, rows, one tile, the other), with zeros in both.
  template <class Body>
  void walk(int64_t band, Body body) const {
    const Panel tiles{tiles_ + band * 2 * kTileRows * pitch_, pitch_};
    const int64_t end = std::min(rows_, bands_.end(band) * unit_);
    for (int64_t first = bands_.begin(band) * unit_; first < end; first += kTileRows) {
      std::fill_n(tiles.data, 2 * kTileRows * pitch_, 0.f);
      body(first, std::min<int64_t>(kTileRows, end - first), tiles, tiles.from(kTileRows, 0));
    }
  }

 private:
  static constexpr int64_t kRowsPerPartialSum = 64;

  int64_t rows_, unit_;
  RowBands bands_;
  int64_t pitch_;
  float* tiles_;
};

}  // namespace

void lora(const LoraArgs& args, Launch& launch) {
  const int64_t rank = args.a.size(0), ins = args.a.size(1), outs = args.b.size(0);
  const Bands bands(args.x, rank, outs, false, launch);
  const Sweep down(Strided::of(args.a), {}, rank, ins, Sweep::kProjects, bands.count(), launch);
  const Sweep up(Strided::of(args.b).transposed(), {}, rank, outs, Sweep::kExpands, bands.count(), launch);
  const Mask mask(args, launch.context());
  if (launch.sizing()) return;

  const StridedRows x(args.x), residual(args.residual), y(args.y), saved(args.hidden);
  launch.parallel_for(bands.count(), [&](int64_t band) {
    bands.walk(band, [&](int64_t first, int64_t rows, Panel hidden, Panel) {
      down.run(band, first, rows, {&x, &mask, hidden});
      for (int64_t row = 0; row < rows && rank > 0; ++row) write(saved, {first + row, 0, rank}, hidden.row(row));
      up.run(band, first, rows, {if_present(residual), nullptr, {}, hidden, &y, scale_of(args), bool(residual)});
    });
  });
}

void lora_backward(const LoraBackwardArgs& args, Launch& launch) {
  const int64_t rank = args.a.size(0), ins = args.a.size(1), outs = args.b.size(0);
  const bool goes_on = args.grad_x || args.grad_a;
  const Bands bands(args.x, rank, outs, args.grad_a || args.grad_b, launch);
  const int up_jobs = goes_on ? Sweep::kProjects : 0, down_jobs = args.grad_x ? Sweep::kExpands : 0;
  const Sweep up(Strided::of(args.b).transposed(), Strided::of(args.grad_b).transposed(), rank, outs, up_jobs,
                 bands.count(), launch);
  const Sweep down(Strided::of(args.a), Strided::of(args.grad_a), rank, ins, down_jobs, bands.count(), launch);
  const Mask mask(args, launch.context());
  const float scale = scale_of(args);
  if (launch.sizing()) return;

  const StridedRows grad_y(args.grad_y), saved(args.hidden), grad_x(args.grad_x), grad_residual(args.grad_residual);
  const StridedRows x(args.grad_a ? args.x : Tensor{});
  launch.parallel_for(bands.count(), [&](int64_t band) {
    up.clear(band), down.clear(band);
    bands.walk(band, [&](int64_t first, int64_t rows, Panel hidden, Panel grad_hidden) {
      for (int64_t row = 0; row < rows && rank > 0; ++row) {
        const float* given = read(saved, {first + row, 0, rank}, hidden.row(row));
        if (given != hidden.row(row)) std::copy_n(given, rank, hidden.row(row));
      }
      up.run(band, first, rows, {&grad_y, nullptr, goes_on ? grad_hidden : Panel{}, hidden});
      if (goes_on) down.run(band, first, rows, {if_present(x), &mask, {}, grad_hidden, if_present(grad_x), scale});
      for (int64_t row = first; grad_residual && row < first + rows; ++row) {
        for_each_tile(row, outs, [&](const Tile& tile) {
          TileBuffer buffer;
          write(grad_residual, tile, read(grad_y, tile, buffer.values));
        });
      }
    });
  });
  up.finish(scale), down.finish(scale);
}

}  // namespace lightop::lora::LIGHTOP_ISA
