// A matrix product on float operands, as every device's GEMM takes it. A dense one is a grouped one with one group.
#pragma once

#include "runtime/tensor.h"

namespace lightop::gemm {

// A stack of matrices with any strides, in elements. An absent one has no dtype.
struct MatrixView {
  MatrixView() = default;
  // Dense rows.
  MatrixView(char* data, Dtype dtype, int64_t rows, int64_t columns, int64_t row_stride)
      : data(data), dtype(dtype), rows(rows), columns(columns), row_stride(row_stride) {}

  // Of [groups, rows, columns] or [rows, columns].
  static MatrixView of(const Tensor& tensor) {
    if (!tensor) return {};
    MatrixView view(tensor.data(), tensor.dtype(), tensor.size(-2), tensor.size(-1), tensor.stride(-2));
    view.column_stride = tensor.stride(-1);
    if (tensor.rank() == 3) view.groups = tensor.size(0), view.group_stride = tensor.stride(0);
    return view;
  }

  // Of [groups, columns] or [columns], with one row in each group.
  static MatrixView of_vectors(const Tensor& tensor) {
    if (!tensor) return {};
    MatrixView view(tensor.data(), tensor.dtype(), 1, tensor.size(-1), 0);
    view.column_stride = tensor.stride(-1);
    if (tensor.rank() == 2) view.groups = tensor.size(0), view.group_stride = tensor.stride(0);
    return view;
  }

  // Of a dense tensor of any rank, as every output is.
  static MatrixView of_rows(const Tensor& dense) {
    return dense ? MatrixView(dense.data(), dense.dtype(), dense.rows(), dense.width(), dense.width()) : MatrixView();
  }

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }
  LIGHTOP_HOST_DEVICE char* address(int64_t row, int64_t column, int64_t group = 0) const {
    return data + (group * group_stride + row * row_stride + column * column_stride) * float_bytes(dtype);
  }

  MatrixView transposed() const {
    MatrixView view = *this;
    std::swap(view.rows, view.columns), std::swap(view.row_stride, view.column_stride);
    return view;
  }

  MatrixView with_columns(int64_t first, int64_t count, int64_t step = 1) const {
    MatrixView view = *this;
    if (data) view.data = address(0, first);  // there is none while the workspace is sized
    view.columns = count, view.column_stride *= step;
    return view;
  }
  MatrixView with_rows(int64_t first, int64_t count) const {
    return transposed().with_columns(first, count).transposed();
  }

  char* data = nullptr;
  Dtype dtype = LIGHTOP_NONE;
  int64_t rows = 0, columns = 0, row_stride = 0, column_stride = 1, groups = 1, group_stride = 0;
};

// Runs of consecutive positions along one axis of a product. The arrays are on the product's device, so the host never
// has to know a group's size.
struct Groups {
  enum Axis {
    kNone,
    kRows,   // each run of rows has its own B and bias
    kDepth,  // each run of the summed axis has its own result
  };

  Axis axis = kNone;
  int count = 1;
  int positions = 0;            // the most that the runs can add up to
  const int* starts = nullptr;  // of each run, and then the end of the last
  bool gathers = false;         // whether A is read at `sources[position]` in place of each position
  const int* sources = nullptr;
};

// a [m, k] times the transpose of b [n, k].
struct Term {
  MatrixView a, b;
};

// result = the sum of the terms + bias, summed in float32 and rounded once.
struct Product {
  Product() = default;
  Product(const MatrixView& result, const MatrixView& a, const MatrixView& b, const Groups& groups = {})
      : terms{{a, b}}, result(result), groups(groups) {}

  LIGHTOP_HOST_DEVICE int64_t rows() const { return groups.axis == Groups::kRows ? groups.positions : terms[0].a.rows; }
  LIGHTOP_HOST_DEVICE int64_t columns() const { return terms[0].b.rows; }

  static constexpr int kMostTerms = 3;
  Term terms[kMostTerms];  // absent ones come last. Only a dense product has several
  MatrixView result, bias;
  bool accumulates = false;  // adds to what the result holds, which must be float32
  Groups groups;
  // For an epilogue that takes two products of one A together, as a gated activation does. It has the shape of B.
  MatrixView paired_b, paired_bias;
};

// Numbers the tiles of a product without knowing its groups' sizes. Some numbers get no rows.
class Tiling {
 public:
  struct Tile {
    int group;
    int64_t first_row, first_column;
    int rows;
  };

  LIGHTOP_HOST_DEVICE Tiling(const Product& product, int tile_rows, int tile_columns)
      : p_(product),
        tile_rows_(tile_rows),
        tile_columns_(tile_columns),
        down_(product.rows() / tile_rows + (product.groups.axis == Groups::kRows ? product.groups.count : 1)),
        across_(ceil_div(product.columns() * (product.paired_b ? 2 : 1), tile_columns)) {}

  LIGHTOP_HOST_DEVICE int64_t count() const {
    return down_ * across_ * (p_.groups.axis == Groups::kDepth ? p_.groups.count : 1);
  }

  LIGHTOP_HOST_DEVICE Tile operator[](int64_t index) const {
    const int64_t down = index / across_ % down_;
    int64_t first_row = down * tile_rows_, end = p_.rows();
    int group = index / across_ / down_;
    if (p_.groups.axis == Groups::kRows) {
      for (int beyond = p_.groups.count; beyond - group > 1;) {
        const int middle = group + (beyond - group) / 2;
        (first_down(middle) <= down ? group : beyond) = middle;
      }
      first_row = p_.groups.starts[group] + (down - first_down(group)) * tile_rows_, end = p_.groups.starts[group + 1];
    }
    const int rows = end <= first_row ? 0 : end - first_row < tile_rows_ ? end - first_row : tile_rows_;
    return {group, first_row, index % across_ * tile_columns_, rows};
  }

 private:
  // The gap to the next group's leaves room for a last, partial tile.
  LIGHTOP_HOST_DEVICE int64_t first_down(int group) const {
    return int64_t{p_.groups.starts[group] / tile_rows_} + group;
  }

  const Product& p_;
  int tile_rows_, tile_columns_;
  int64_t down_, across_;
};

}  // namespace lightop::gemm
