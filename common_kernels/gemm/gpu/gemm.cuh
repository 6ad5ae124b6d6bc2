// The GEMMs of one call of an op. gemm/product.h says what they compute.
//
//   Gemm gemm(dtype, launch);
//   const MatrixView x = gemm.operand(args.x), w = gemm.operand(MatrixView::of(args.w));
//   if (launch.sizing()) return;
//   gemm.begin();
//   gemm.multiply({Product(MatrixView::of_rows(args.y), x, w)});
//
// Hopper's kernel (gemm/sm90/kernel.cuh) takes float16 and bfloat16, and gemm/sm80/few_rows.cu their plain products
// of a few rows. The baseline takes all else, slowly.
#pragma once

#include <initializer_list>

#include "gemm/fast_kernel.h"
#include "gemm/gpu/row_sums.cuh"
#include "gemm/gpu/strip.cuh"
#include "gpu/launch.cuh"
#include "runtime/rows.h"

namespace lightop::gemm::gpu {

constexpr int kMostProducts = 4, kMostLaunchedTerms = kMostProducts - 1 + Product::kMostTerms;
constexpr int64_t kLongestAxis = 1 << 29;  // for Hopper's kernel, which counts in 32 bits

// The epilogue that only stores the product's result.
struct Store;

// What each of Hopper's blocks may hand to another that shares its tile: its sums, from eight warps.
constexpr int kHandedSums = 128 * kStripColumns, kHandingWarps = 8;

// What a launch of Hopper's kernel has beside its products.
struct LaunchExtras {
  float* handed_sums = nullptr;
  int* flags = nullptr;  // one for each warp that hands sums over. A launch leaves them as clear as it finds them
  int* tickets = nullptr;
  int flags_to_clear = 0;  // for later launches, by one that uses none itself
  int side_sum_count = 0;
  RowSum side_sums[kMostRowSums];
};

// Whether the strides let 16-bit rows be moved in whole chunks.
inline bool has_aligned_rows(const MatrixView& matrix) {
  auto is_usable = [](int64_t stride) { return stride > 0 && stride <= kLongestAxis && stride % kChunk == 0; };
  return matrix.column_stride == 1 && is_usable(matrix.row_stride) &&
         (matrix.groups == 1 || (matrix.group_stride > 0 && matrix.group_stride % kChunk == 0));
}

class Gemm {
 public:
  Gemm(Dtype dtype, Launch& launch);

  // These take workspace. An operand is used in place if it has the dtype and either axis suits the kernel, and
  // otherwise through a copy that is rounded to the dtype.
  MatrixView operand(const MatrixView& matrix);
  // The operands on one side of a product must have the same axis dense.
  MatrixView operand_like(const MatrixView& other, const MatrixView& matrix);
  // All a tensor's rows, as rows in memory too.
  MatrixView operand(const Tensor& rows);
  // The same, with the layout of a temporary. For what an epilogue reads, which may be absent.
  MatrixView dense_operand(const Tensor& rows);
  MatrixView temporary(int64_t rows, int64_t columns);

  // Once, before the first product.
  void begin() const;

  // They are taken during the next call of multiply, or before it.
  void sum_rows_meanwhile(std::initializer_list<RowSum> sums);

  // At most kMostProducts, none of which reads another's result, and of which only one has several terms. Those without
  // a result are skipped.
  void multiply(std::initializer_list<Product> products);

  // Hands the product to an epilogue (gemm/gpu/strip.cuh) instead. gemm/gpu/baseline.cuh defines it.
  template <class Epilogue>
  void multiply(const Product& product, const Epilogue& epilogue);

  static constexpr int kMostCopies = 7;
  struct Copy {
    StridedRows source{nullptr, LIGHTOP_NONE};
    MatrixView target;
  };

 private:
  MatrixView copied(const StridedRows& source, int64_t groups, int64_t rows, int64_t columns);
  LaunchExtras next_extras(bool hands_over, bool draws_tickets);
  void finish_row_sums();
  bool uses_warpgroups(const Product& product) const;
  void enqueue_by_warpgroups(const Product* products, int count);
  template <class Epilogue>
  void enqueue_by_warpgroups(const Product& product, const Epilogue& epilogue);

  Dtype dtype_;
  Launch& launch_;
  bool has_warpgroups_;
  LaunchExtras extras_;
  int flag_count_ = 0, tickets_used_ = 0;
  bool flags_are_clear_ = false;
  Copy copies_[kMostCopies];
  int copy_count_ = 0;
};

bool fits_warpgroups(const Product& product, Dtype dtype);
void enqueue_few_rows(const Product* products, int count, Dtype dtype, const Launch& launch);

}  // namespace lightop::gemm::gpu
