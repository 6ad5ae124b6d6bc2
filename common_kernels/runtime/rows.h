// Views of a tensor as rows along its last axis.
#pragma once

#include "runtime/tensor.h"

namespace lightop {

// Maps a row's number to an offset, through any number of strided leading axes.
class RowIndexer {
 public:
  RowIndexer() = default;
  // Axes that follow one another in memory merge, so that a dense tensor needs no division.
  RowIndexer(const int64_t* shape, const int64_t* strides, int axes, int64_t base = 0) : base_(base), last_(-1) {
    for (int axis = axes - 1; axis >= 0; --axis) {
      if (shape[axis] <= 1) continue;
      if (last_ >= 0 && strides[axis] == sizes_[last_] * strides_[last_]) {
        sizes_[last_] *= shape[axis];
      } else {
        sizes_[++last_] = shape[axis];
        strides_[last_] = strides[axis];
      }
    }
    if (last_ < 0) last_ = 0;
  }

  LIGHTOP_HOST_DEVICE int64_t operator()(int64_t row) const { return offset_of(row); }

  // A GPU divides much faster in 32 bits, which is enough if the number of rows fits.
  template <class Int>
  LIGHTOP_HOST_DEVICE int64_t offset_of(Int row) const {
    int64_t offset = base_;
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#pragma unroll 1
#endif
    for (int axis = 0; axis < last_; ++axis) {
      offset += row % static_cast<Int>(sizes_[axis]) * strides_[axis];
      row /= static_cast<Int>(sizes_[axis]);
    }
    return offset + row * strides_[last_];
  }

  // The axes that are left after merging, innermost first.
  LIGHTOP_HOST_DEVICE int outermost() const { return last_; }
  LIGHTOP_HOST_DEVICE int64_t size(int axis) const { return sizes_[axis]; }
  LIGHTOP_HOST_DEVICE int64_t stride(int axis) const { return strides_[axis]; }

  bool evenly_spaced() const { return last_ == 0; }
  int64_t spacing() const { return strides_[0]; }

  // Whether every row's offset equals row * width, modulo `modulus`.
  bool congruent(int64_t width, int modulus) const {
    int64_t dense_stride = width;
    for (int axis = 0; axis <= last_ && sizes_[axis] > 1; dense_stride *= sizes_[axis++]) {
      if ((strides_[axis] - dense_stride) % modulus != 0) return false;
    }
    return base_ % modulus == 0;
  }

 private:
  int64_t base_ = 0;
  int last_ = 0;  // the outermost axis; they are stored innermost first
  int64_t sizes_[LIGHTOP_MAX_RANK] = {};
  int64_t strides_[LIGHTOP_MAX_RANK] = {};
};

// A tensor with any strides. An absent one has dtype LIGHTOP_NONE.
struct StridedRows {
  explicit StridedRows(const Tensor& tensor) : data(tensor.data()), dtype(tensor.dtype()) {
    if (!tensor) return;
    row_offset = RowIndexer(tensor.shape(), tensor.strides(), tensor.rank() - 1);
    column_stride = tensor.width() > 1 ? tensor.stride(-1) : 1;
  }
  // One long dense row.
  StridedRows(char* data, Dtype dtype) : data(data), dtype(dtype) {}

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }
  // For floating-point tensors.
  LIGHTOP_HOST_DEVICE char* address(int64_t row, int64_t column) const {
    return data + (row_offset(row) + column * column_stride) * float_bytes(dtype);
  }

  char* data;
  Dtype dtype;
  int64_t column_stride = 1;
  RowIndexer row_offset;
};

}  // namespace lightop
