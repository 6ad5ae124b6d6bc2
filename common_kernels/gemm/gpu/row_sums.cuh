// Sums over runs of a matrix's rows, in a fixed order, as the gradients of biases are.
#pragma once

#include "gemm/product.h"
#include "runtime/launch.h"

namespace lightop::gemm::gpu {

struct RowSum {
  MatrixView source, result;  // which has a row for each run
  int64_t run_rows = 0;       // unless `groups` has the runs
  Groups groups;
  const float* weights = nullptr;  // of each position
};

constexpr int kMostRowSums = 3;

// A long sum has two stages. The first takes runs of this many rows.
constexpr int kSummedRows = 256;

// Room for that many partial sums of a bias's gradient, if it is wanted.
MatrixView partial_sums(const Tensor& gradient, int64_t rows, Launch& launch);

// In one launch.
void enqueue_row_sums(const RowSum* sums, int count, const Launch& launch);

}  // namespace lightop::gemm::gpu
