// The products of gemm/product.h on the CPU, in float32 arithmetic, for operands of any dtypes and strides.
#pragma once

#include "gemm/product.h"
#include "runtime/launch.h"
#include "simd/tile.h"

namespace lightop::gemm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

// Does nothing without a result. It takes no workspace, and no paired B.
void multiply(const Product& product, const Launch& launch);

// Move a run of one row of a matrix from and to float32.
void read_run(const MatrixView& matrix, const Tile& run, int64_t group, float* values);
void write_run(const MatrixView& matrix, const Tile& run, int64_t group, const float* values);

inline MatrixView temporary(Dtype dtype, int64_t rows, int64_t columns, Launch& launch) {
  return {launch.take<char>(rows, columns, float_bytes(dtype)), dtype, rows, columns, columns};
}

// All a tensor's rows as a matrix: in place if they are evenly spaced, else through a copy in the workspace.
class TensorRows : public MatrixView {
 public:
  TensorRows(const Tensor& tensor, Launch& launch);
  // Makes the copy, if there is one.
  void prepare() const;

 private:
  StridedRows source_;
};

}  // namespace lightop::gemm::LIGHTOP_ISA
