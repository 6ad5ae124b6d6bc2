// Sums the logits' gradient over the axes that the bias broadcasts along.
#pragma once

#include "gpu/column_plan.h"
#include "gpu/column_sums.cuh"
#include "softmax/problem.h"

namespace lightop::softmax::gpu {

using namespace lightop::gpu;

class BiasGradient {
 public:
  // `grad_bias` may be absent. The scores must not be empty.
  BiasGradient(const Tensor& grad_bias, const Tensor& scores, Launch& launch);

  // Where the softmax kernel leaves the logits' gradient. Absent if it is not needed.
  const Matrix& grad_logits() const { return grad_logits_; }
  void finish(const Launch& launch) const;

 private:
  Tensor grad_bias_;
  BiasRows rows_;
  Matrix grad_logits_;
  ColumnPlan plan_{};
  ColumnSum sum_;
};

}  // namespace lightop::softmax::gpu
