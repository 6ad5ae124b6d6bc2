// A softmax as its GPU kernels see it, and the three kinds of kernel that can run it.
#pragma once

#include "gpu/matrix.cuh"
#include "gpu/row_plan.h"
#include "softmax/problem.h"

namespace lightop::gpu {

// What turns scores into logits, and the dropout that follows the softmax.
struct Attention {
  template <class Args>
  Attention(const Args& args, const Tensor& scores, const lightop_context& context)
      : scale(args.scale),
        bias(broadcast_rows(args.bias, scores)),
        masked_out(broadcast_rows(args.masked_out, scores)),
        causality(args.causal, scores, context),
        dropout(args.p, true, args.seed, args.fixed_seed),
        global(scores, context) {}

  bool does_anything() const { return scale != 1 || bias || masked_out || causality.active || dropout.active; }

  float scale;
  StridedRows bias, masked_out;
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

  LIGHTOP_DEVICE float inverse_of(float sum) const { return sum == 0 && zeroes_hidden_rows ? 0 : __frcp_rn(sum); }
};

struct SoftmaxBackward {
  int64_t rows, width;
  bool logarithm;
  Matrix saved;  // y or, if there are statistics, x
  Matrix stats, grad_y, grad_x;
  Matrix grad_logits;  // float32, for the bias's gradient to be summed from
  Attention attention;
};

// Resident kernels keep a row in registers, and so move every byte once.

constexpr RowShare kMixedSoftmaxShare{16, 4, 512};
constexpr RowShare kSoftmaxShares[] = {{16, 8, 512}, {32, 8, 512}};

template <Dtype kDtype>
void enqueue_resident(const SoftmaxForward& problem, const RowPlan& plan, const Launch& launch);
template <Dtype kDtype>
void enqueue_resident(const SoftmaxBackward& problem, const RowPlan& plan, const Launch& launch);

// Streaming kernels read the row twice, and so take any width and alignment.

int64_t softmax_record_count(int64_t rows, int64_t width, const DeviceInfo& device);
void enqueue_streaming(const SoftmaxForward& problem, float2* records, const Launch& launch);
void enqueue_streaming(const SoftmaxBackward& problem, float2* records, const Launch& launch);

// Column kernels take an axis that is not the last. In backward, `input` is y.
void softmax_columns(const SoftmaxShape& shape, bool logarithm, const Tensor& input, const Tensor& grad_y,
                     const Tensor& output, Launch& launch);

}  // namespace lightop::gpu
