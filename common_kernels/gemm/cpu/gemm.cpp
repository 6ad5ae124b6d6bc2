// A task is a tile of the result, whose sums stay in cache. For each step of the depth it lays B out in panels of two
// vectors' width, and widens A a block of rows at a time, in whichever order memory has it. A panel then meets a few
// rows at a time in registers. Each step is summed apart, so the error grows slowly with the depth.
#include "gemm/cpu/gemm.h"

#include "simd/registers.h"
#include "simd/transpose.h"

namespace lightop::gemm::LIGHTOP_ISA {
namespace {

constexpr int kTileRows = 192, kTileColumns = 128, kDepth = 128, kBlockRows = 48;
constexpr int kPanelColumns = 2 * kLanes, kRegisterRows = kLanes == 16 ? 12 : kLanes == 8 ? 6 : 4;
static_assert(kTileRows % kBlockRows == 0 && kBlockRows % kRegisterRows == 0 && kTileColumns % kPanelColumns == 0);

class TileProduct {
 public:
  TileProduct(const Product& product, const Tiling::Tile& tile)
      : p_(product),
        tile_(tile),
        columns_(std::min<int64_t>(product.columns() - tile.first_column, kTileColumns)),
        b_group_(product.groups.axis == Groups::kRows ? tile.group : 0),
        result_group_(product.groups.axis == Groups::kDepth ? tile.group : 0) {}

  void run() {
    begin_sums();
    for (const Term& term : p_.terms) {
      const bool is_run = p_.groups.axis == Groups::kDepth;
      const int64_t end = !term.a ? 0 : is_run ? p_.groups.starts[tile_.group + 1] : term.b.columns;
      for (int64_t first = is_run ? p_.groups.starts[tile_.group] : 0; first < end; first += kDepth) {
        add_step(term, first, std::min<int64_t>(end - first, kDepth));
      }
    }
    store_sums();
  }

 private:
  void begin_sums() {
    float biases[kTileColumns] = {}, earlier[kTileColumns];
    if (p_.bias) read_run(p_.bias, {0, tile_.first_column, columns_}, b_group_, biases);
    for (int row = 0; row < round_up(tile_.rows, kRegisterRows); ++row) {
      std::copy_n(biases, kTileColumns, sums_[row]);
      if (!p_.accumulates || row >= tile_.rows) continue;
      read_run(p_.result, {tile_.first_row + row, tile_.first_column, columns_}, result_group_, earlier);
      add_to(sums_[row], earlier, columns_);
    }
  }

  void store_sums() const {
    if (p_.result.column_stride == 1) {
      for (int row = 0; row < tile_.rows; ++row) {
        write_run(p_.result, {tile_.first_row + row, tile_.first_column, columns_}, result_group_, sums_[row]);
      }
      return;
    }
    float down[kTileRows];
    for (int column = 0; column < columns_; ++column) {
      for (int row = 0; row < tile_.rows; ++row) down[row] = sums_[row][column];
      write_run(p_.result.transposed(), {tile_.first_column + column, tile_.first_row, tile_.rows}, result_group_,
                down);
    }
  }

  void add_step(const Term& term, int64_t first, int depth) {
    lay_out_b(term.b, first, depth);
    const bool gathers = p_.groups.gathers;
    const bool by_depth =
        gathers ? p_.groups.axis == Groups::kDepth : term.a.row_stride == 1 && term.a.column_stride != 1;
    auto source = [&](int64_t position) { return gathers ? p_.groups.sources[position] : position; };
    for (int block = 0; block < tile_.rows; block += kBlockRows) {
      const int rows = std::min(tile_.rows - block, kBlockRows);
      const int64_t first_row = tile_.first_row + block;
      if (rows % kRegisterRows != 0) std::fill_n(a_, kBlockRows * kDepth, 0.f);
      if (by_depth) {
        for (int k = 0; k < depth; ++k)
          read_run(term.a.transposed(), {source(first + k), first_row, rows}, 0, a_ + k * kBlockRows);
        multiply_block<1, kBlockRows>(block, rows, depth);
      } else {
        for (int row = 0; row < rows; ++row)
          read_run(term.a, {source(first_row + row), first, depth}, 0, a_ + row * kDepth);
        multiply_block<kDepth, 1>(block, rows, depth);
      }
    }
  }

  void lay_out_b(const MatrixView& b, int64_t first, int depth) {
    const int padded = round_up(columns_, kPanelColumns);
    if (b.row_stride == 1 && b.column_stride != 1) {
      alignas(64) float row[kTileColumns] = {};
      for (int k = 0; k < depth; ++k) {
        read_run(b.transposed(), {first + k, tile_.first_column, columns_}, b_group_, row);
        for (int at = 0; at < padded; at += kPanelColumns)
          std::copy_n(row + at, kPanelColumns, b_[at / kPanelColumns][k]);
      }
      return;
    }
    alignas(64) float rows[kLanes][kDepth];
    for (int at = 0; at < padded; at += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int count = at + lane < columns_ ? depth : 0;
        if (count > 0) read_run(b, {tile_.first_column + at + lane, first, count}, b_group_, rows[lane]);
        std::fill(rows[lane] + count, rows[lane] + round_up(depth, 4), 0.f);
      }
      for (int k = 0; k < depth; k += 4) {
        for_each_transposed(reinterpret_cast<const int8_t*>(rows[0] + k), sizeof rows[0], [&](int i, Ints words) {
          WholeStep{at % kPanelColumns}.store(b_[at / kPanelColumns][k + i], words);
        });
      }
    }
  }

  template <int kRowStride, int kDepthStride>
  void multiply_block(int block, int rows, int depth) {
    for (int at = 0; at < columns_; at += kPanelColumns) {
      for (int row = 0; row < rows; row += kRegisterRows) {
        const float *a = a_ + row * kRowStride, *b = b_[at / kPanelColumns][0];
        Vec sums[kRegisterRows][2] = {};
        for (int k = 0; k < depth; ++k, a += kDepthStride, b += kPanelColumns) {
          const Vec left = WholeStep{0}.load(b), right = WholeStep{kLanes}.load(b);
          unrolled<kRegisterRows>([&](int i) {
            const Vec value = splat(a[i * kRowStride]);
            multiply_add(sums[i][0], value, left), multiply_add(sums[i][1], value, right);
          });
        }
        unrolled<2 * kRegisterRows>([&](int i) {
          const WholeStep step{at + i % 2 * kLanes};
          float* const totals = sums_[block + row + i / 2];
          step.store(totals, step.load(totals) + sums[i / 2][i % 2]);
        });
      }
    }
  }

  const Product& p_;
  Tiling::Tile tile_;
  int columns_, b_group_, result_group_;
  alignas(64) float sums_[kTileRows][kTileColumns];
  alignas(64) float b_[kTileColumns / kPanelColumns][kDepth][kPanelColumns];
  alignas(64) float a_[kBlockRows * kDepth];
};

}  // namespace

void multiply(const Product& product, const Launch& launch) {
  if (!product.result || product.rows() == 0 || product.groups.count == 0) return;
  const Tiling tiling(product, kTileRows, kTileColumns);
  launch.parallel_for(tiling.count(), [&](int64_t index) {
    if (const Tiling::Tile tile = tiling[index]; tile.rows > 0) TileProduct(product, tile).run();
  });
}

void read_run(const MatrixView& matrix, const Tile& run, int64_t group, float* values) {
  const char* source = matrix.address(run.row, run.column, group);
  const auto* floats = reinterpret_cast<const float*>(source);
  const auto* shorts = reinterpret_cast<const uint16_t*>(source);
  if (matrix.dtype == LIGHTOP_FLOAT16) return widen_run<Float16>(shorts, matrix.column_stride, run.count, values);
  if (matrix.dtype == LIGHTOP_BFLOAT16) return widen_run<BFloat16>(shorts, matrix.column_stride, run.count, values);
  if (matrix.column_stride == 1) return for_each_step(run.count, [=](auto s) { s.store(values, s.load(floats)); });
  for (int64_t i = 0; i < run.count; ++i) values[i] = floats[i * matrix.column_stride];
}

void write_run(const MatrixView& matrix, const Tile& run, int64_t group, const float* values) {
  char* const target = matrix.address(run.row, run.column, group);
  auto store = [&](auto* elements, auto convert) {
    for_each_step(run.count, [&](auto s) {
      const auto converted = convert(s.load(values));
      if (matrix.column_stride == 1) return s.store(elements, converted);
      for (int lane = 0; lane < kLanes && s.at + lane < run.count; ++lane) {
        elements[(s.at + lane) * matrix.column_stride] = converted[lane];
      }
    });
  };
  auto* shorts = reinterpret_cast<uint16_t*>(target);
  if (matrix.dtype == LIGHTOP_FLOAT16) return store(shorts, [](Vec v) { return Float16::from_float(v); });
  if (matrix.dtype == LIGHTOP_BFLOAT16) return store(shorts, [](Vec v) { return BFloat16::from_float(v); });
  store(reinterpret_cast<float*>(target), [](Vec v) { return v; });
}

TensorRows::TensorRows(const Tensor& tensor, Launch& launch) : MatrixView(of_rows(tensor)), source_(tensor) {
  if (source_.row_offset.evenly_spaced()) {
    row_stride = source_.row_offset.spacing(), column_stride = source_.column_stride;
  } else {
    data = launch.take<char>(rows, columns, float_bytes(dtype));
  }
}

void TensorRows::prepare() const {
  for (int64_t row = 0; row < rows && !source_.row_offset.evenly_spaced(); ++row) {
    for (int64_t column = 0; column < columns; column += kShortTileWidth) {
      ShortTileBuffer buffer;
      const Tile run{row, column, std::min(columns - column, kShortTileWidth)};
      write_run(*this, run, 0, read(source_, run, buffer.values));
    }
  }
}

}  // namespace lightop::gemm::LIGHTOP_ISA
