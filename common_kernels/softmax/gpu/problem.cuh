// A softmax as its GPU kernels see it, and the four kinds of kernel that can run it.
#pragma once

#include "gpu/matrix.cuh"
#include "gpu/row_plan.h"
#include "runtime/short_divisor.h"
#include "softmax/problem.h"

namespace lightop::softmax::gpu {

using namespace lightop::gpu;

// The bytes that a mask's elements lie among. Empty unless its keys are adjacent.
struct MaskExtent {
  MaskExtent(const Tensor& mask, int64_t key_stride) {
    if (!mask || key_stride != 1) return;
    begin = end = mask.data();
    for (int axis = 0; axis < mask.rank(); ++axis)
      (mask.stride(axis) < 0 ? begin : end) += (mask.size(axis) - 1) * mask.stride(axis);
    ++end;
  }

  LIGHTOP_DEVICE bool holds(const void* first, int bytes) const {
    return first >= begin && static_cast<const char*>(first) + bytes <= end;
  }

  const char *begin = nullptr, *end = nullptr;
};

// A mask or a bias. An `int` row stands for a problem of fewer than 2^31 rows, and is found without dividing.
struct BroadcastRows : StridedRows {
  BroadcastRows(const Tensor& tensor, const Tensor& scores) : StridedRows(broadcast_rows(tensor, scores)) {
    for (int axis = 0; axis < row_offset.outermost(); ++axis)
      sizes[axis] = ShortDivisor(std::min<int64_t>(row_offset.size(axis), INT32_MAX));
  }

  LIGHTOP_DEVICE int64_t offset_of(int64_t row) const { return row_offset(row); }
  LIGHTOP_DEVICE int64_t offset_of(int row) const {
    uint32_t rest = row;
    int64_t offset = 0;
#pragma unroll 1
    for (int axis = 0; axis < row_offset.outermost(); ++axis) {
      const uint32_t outer = sizes[axis].quotient(rest);
      offset += (rest - outer * sizes[axis].value) * row_offset.stride(axis);
      rest = outer;
    }
    return offset + rest * row_offset.stride(row_offset.outermost());
  }

  ShortDivisor sizes[LIGHTOP_MAX_RANK] = {};
};

// What turns scores into logits, and the dropout that follows the softmax.
struct Attention {
  template <class Args>
  Attention(const Args& args, const Tensor& scores, const lightop_context& context)
      : scale(args.scale),
        bias(args.bias, scores),
        masked_out(args.masked_out, scores),
        mask_extent(args.masked_out, masked_out.column_stride),
        causality(args.causal, scores, context),
        dropout(args.p, true, args.seed, args.fixed_seed),
        global(scores, context) {}

  bool does_anything() const { return scale != 1 || bias || masked_out || causality.active || dropout.active; }

  float scale;
  BroadcastRows bias, masked_out;
  MaskExtent mask_extent;
  Causality causality;
  Dropout dropout;
  GlobalRows global;
};

struct SoftmaxForward {
  int64_t rows, width;
  bool logarithm, zeroes_hidden_rows;
  Matrix x, y;
  float* stats;
  Attention attention;

  bool builds_logits() const { return attention.does_anything(); }
  LIGHTOP_DEVICE float inverse_of(float sum) const { return sum == 0 && zeroes_hidden_rows ? 0 : __frcp_rn(sum); }
};

struct SoftmaxBackward {
  int64_t rows, width;
  bool logarithm;
  Matrix saved;  // y or, if there are statistics, x
  Matrix stats, grad_y, grad_x;
  Matrix grad_logits;  // float32, for the bias's gradient to be summed from
  Attention attention;

  bool builds_logits() const { return static_cast<bool>(stats); }
};

// Resident kernels keep a row in registers, and so move every byte once.

// Building logits takes so many instructions that few lanes can be left idle.
constexpr RowShare kAttentionShares[] = {{16, 8, 512}, {32, 8, 512}, {24, 8, 512}};
// The last fits in registers only in the forward kernel. It is for rows that need a cluster, and halves its meetings.
constexpr RowShare kPlainShares[] = {{16, 8, 512}, {32, 8, 512}, {64, 8, 512}};
// HIP builds only the first, since its 64 KB of shared memory leaves the others little room.
constexpr int softmax_share_count(bool is_attention, bool takes_widest) {
  return kIsHip ? 1 : is_attention || takes_widest ? 3 : 2;
}

template <Dtype kDtype>
void enqueue_resident(const SoftmaxForward& problem, const RowPlan& plan, const Launch& launch);
template <Dtype kDtype>
void enqueue_resident(const SoftmaxBackward& problem, const RowPlan& plan, const Launch& launch);

// Short-row kernels take dense 16-bit rows that a warp can hold. These return false if they have done nothing.

bool try_short_rows(const SoftmaxForward& problem, const Launch& launch);
bool try_short_rows(const SoftmaxBackward& problem, const Launch& launch);

// Streaming kernels read the row twice, and so take any width and alignment.

int64_t softmax_record_count(int64_t rows, int64_t width, const DeviceInfo& device);
void enqueue_streaming(const SoftmaxForward& problem, float2* records, const Launch& launch);
void enqueue_streaming(const SoftmaxBackward& problem, float2* records, const Launch& launch);

// Column kernels take an axis that is not the last. In backward, `input` is y.
void softmax_columns(const SoftmaxShape& shape, bool logarithm, const Tensor& input, const Tensor& grad_y,
                     const Tensor& output, Launch& launch);

}  // namespace lightop::softmax::gpu
