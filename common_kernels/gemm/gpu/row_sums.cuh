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

constexpr int kMostRowSums = 2;

// In one launch.
void enqueue_row_sums(const RowSum* sums, int count, const Launch& launch);

}  // namespace lightop::gemm::gpu
