// LoRA's update, with x as rows. Dropout multiplies x, and its gradient, by zeros and ones, and joins the scale:
//
//   forward   hidden = x a^T              y = scale * hidden b^T + residual
//   backward  grad_hidden = grad_y b      grad_b = scale * grad_y^T hidden
//             grad_x = scale * grad_hidden a      grad_a = scale * grad_hidden^T x
//
// The rank is small, so the cost is that of moving the wide tensors. Each of those is swept once, for all of the three
// products that it takes part in: a projection onto the rank, a sum down the rows, and an expansion from the rank.
#pragma once

#include "generated/lora_args.h"
#include "generated/lora_backward_args.h"
#include "runtime/dropout.h"
#include "runtime/gpu_features.h"

namespace lightop::lora {

// A matrix with any strides, in elements. An absent one has no dtype. Sweeps see both factors as [rank, width].
struct Strided {
  static Strided of(const Tensor& matrix) {
    return matrix ? Strided{matrix.data(), matrix.stride(0), matrix.stride(1), matrix.dtype()} : Strided{};
  }

  Strided transposed() const { return {data, column_stride, row_stride, dtype}; }

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }
  LIGHTOP_HOST_DEVICE char* address(int64_t row, int64_t column) const {
    return data + (row * row_stride + column * column_stride) * float_bytes(dtype);
  }

  char* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
  Dtype dtype = LIGHTOP_NONE;
};

// The mask of x.
struct Mask {
  Mask() = default;
  template <class Args>
  Mask(const Args& args, const lightop_context& context)
      : dropout(args.p, /*rescale=*/false, args.seed, args.fixed_seed),
        first_element(rows_of(args.x, context)),
        first_of_all(first_element(0)) {}

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dropout.active; }

  Dropout dropout;
  RowIndexer first_element;  // of each row, in the whole distributed tensor
  int64_t first_of_all = 0;

 private:
  // A shard's description may be of y, which is split as x is but has another width.
  static RowIndexer rows_of(const Tensor& x, lightop_context context) {
    int64_t shape[LIGHTOP_MAX_RANK];
    if (context.shard_rank == x.rank() && context.global_shape) {
      std::copy_n(context.global_shape, x.rank(), shape);
      shape[x.rank() - 1] = x.width(), context.global_shape = shape;
    }
    return GlobalRows(x, context).first_element;
  }
};

template <class Args>
float scale_of(const Args& args) {
  return args.p < 1 ? args.scale / (1 - args.p) : 0;
}

constexpr int kMostFastRank = 32;

// Extents that are not known are given the benefit of the doubt.
inline bool suits_tensor_cores(Dtype dtype, int64_t rank, int64_t ins, int64_t outs) {
  auto is_in_chunks = [](int64_t width) { return width == LIGHTOP_UNKNOWN || (width % 8 == 0 && width < 1 << 24); };
  return kHasTensorCores && dtype != LIGHTOP_FLOAT32 && rank <= kMostFastRank && is_in_chunks(ins) &&
         is_in_chunks(outs);
}

}  // namespace lightop::lora
