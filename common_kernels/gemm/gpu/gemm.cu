#include "gemm/gpu/gemm.cuh"

#include <utility>

#include "gemm/gpu/baseline.cuh"
#include "gpu/sm90/support.h"
#include "runtime/error.h"
#include "runtime/gpu_features.h"

namespace lightop::gemm::gpu {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kTicketCounters = 8;  // which follow the flags

struct Copies {
  Gemm::Copy items[Gemm::kMostCopies];
};

// A row of the grid for each copy. The targets' rows are padded to whole chunks.
__global__ void __launch_bounds__(kCopyThreads) copy_operands(const __grid_constant__ Copies copies) {
  const StridedRows& source = copies.items[blockIdx.y].source;
  const MatrixView& target = copies.items[blockIdx.y].target;
  const int64_t row_chunks = target.row_stride / kChunk, chunks = target.groups * target.rows * row_chunks;
  for (int64_t i = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x; i < chunks;
       i += int64_t{gridDim.x} * kCopyThreads) {
    const int64_t row = i / row_chunks, column = (i - row * row_chunks) * kChunk;
    const ElementSet elements = elements_within<kChunk>(column, target.columns);
    const auto raw = load_some<kChunk>(source.address(row, column), source.dtype, elements, source.column_stride);
    store_whole(target.address(row, column), target.dtype, pack(unpack(raw, source.dtype), target.dtype));
  }
}

__global__ void __launch_bounds__(Baseline::kThreads) multiply_and_store(const __grid_constant__ Product p) {
  __shared__ Baseline::Shared shared;
  for_each_block_task(Baseline::tasks(p), [&](int64_t task) {
    const StripPlace place = Baseline::place_of(p, task);
    if (place.rows == 0) return;
    Baseline::Sums sums;
    Baseline::multiply(p, place, shared, sums);
    const int64_t column = place.first_column + threadIdx.x, group = p.groups.axis == Groups::kDepth ? place.group : 0;
    unrolled<kStripRows>([&](int row) {
      if (row >= place.rows || column >= p.columns()) return;
      char* const target = p.result.address(place.first_row + row, column, group);
      const Chunk<1> value{p.accumulates ? sums[row] + *reinterpret_cast<float*>(target) : sums[row]};
      store_whole(target, p.result.dtype, pack(value, p.result.dtype));
    });
  });
}

// Results are stored fastest by rows.
Product with_result_by_rows(Product p) {
  if (p.result.column_stride == 1 || p.bias || p.groups.gathers || p.groups.axis == Groups::kRows) return p;
  for (Term& term : p.terms) std::swap(term.a, term.b);
  p.result = p.result.transposed();
  return p;
}

bool has_few_rows(const Product& p, Dtype dtype) {
  const Term& term = p.terms[0];
  auto is_readable = [&](const MatrixView& operand) {
    return operand.dtype == dtype && has_aligned_rows(operand) && is_aligned(operand.data, 16);
  };
  const bool is_plain = dtype != LIGHTOP_FLOAT32 && !p.groups.axis && !p.terms[1].a && !p.accumulates;
  return is_plain && p.rows() <= kFewRows && p.columns() <= kLongestAxis && is_readable(term.a) &&
         is_readable(term.b) && term.b.columns > 0 && term.b.columns <= kLongestAxis && term.b.columns % kChunk == 0;
}

}  // namespace

Gemm::Gemm(Dtype dtype, Launch& launch) : dtype_(dtype), launch_(launch), has_warpgroups_(false) {
#ifdef __CUDACC__
  has_warpgroups_ = dtype != LIGHTOP_FLOAT32 && has_warpgroups(launch);
#endif
  if (!has_warpgroups_) return;
  const int blocks = device_of(launch).multiprocessors;
  flag_count_ = blocks * kHandingWarps + kTicketCounters;
  extras_.handed_sums = launch.take<float>(blocks, kHandedSums), extras_.flags = launch.take<int>(flag_count_);
}

MatrixView Gemm::temporary(int64_t rows, int64_t columns) {
  const int64_t pitch = round_up(columns, kChunk);
  return {launch_.take<char>(rows, pitch, float_bytes(dtype_)), dtype_, rows, columns, pitch};
}

MatrixView Gemm::copied(const StridedRows& source, int64_t groups, int64_t rows, int64_t columns) {
  if (copy_count_ == kMostCopies) fail(LIGHTOP_FAILED, "a call has more operands to copy than a launch takes");
  MatrixView target = temporary(groups * rows, columns);
  target.rows = rows, target.groups = groups, target.group_stride = rows * target.row_stride;
  copies_[copy_count_++] = {source, target};
  return target;
}

MatrixView Gemm::operand(const MatrixView& matrix) { return operand_like(matrix, matrix); }

MatrixView Gemm::operand_like(const MatrixView& other, const MatrixView& matrix) {
  if (other.row_stride == 1 && other.column_stride != 1) return operand_like({}, matrix.transposed()).transposed();
  if (!matrix || (matrix.dtype == dtype_ && (!has_warpgroups_ || has_aligned_rows(matrix)))) return matrix;
  StridedRows source(matrix.data, matrix.dtype);
  const int64_t shape[] = {matrix.groups, matrix.rows}, strides[] = {matrix.group_stride, matrix.row_stride};
  source.row_offset = RowIndexer(shape, strides, 2), source.column_stride = matrix.column_stride;
  return copied(source, matrix.groups, matrix.rows, matrix.columns);
}

MatrixView Gemm::operand(const Tensor& rows) {
  const StridedRows source(rows);
  MatrixView matrix = MatrixView::of_rows(rows);
  matrix.column_stride = source.column_stride;
  if (rows.rows() > 1) matrix.row_stride = source.row_offset.spacing();
  const bool is_readable = source.row_offset.evenly_spaced() && (!has_warpgroups_ || has_aligned_rows(matrix));
  return matrix.dtype == dtype_ && is_readable ? matrix : copied(source, 1, matrix.rows, matrix.columns);
}

MatrixView Gemm::dense_operand(const Tensor& rows) {
  const bool is_usable = !rows || (rows.dtype() == dtype_ && rows.is_dense() && rows.width() % kChunk == 0);
  return is_usable ? MatrixView::of_rows(rows) : copied(StridedRows(rows), 1, rows.rows(), rows.width());
}

void Gemm::begin() const {
  Copies copies;
  int64_t most_chunks = 0;
  for (int i = 0; i < copy_count_; ++i) {
    const MatrixView& target = (copies.items[i] = copies_[i]).target;
    most_chunks = std::max(most_chunks, target.groups * target.group_stride / kChunk);
  }
  if (most_chunks == 0) return;
  Grid grid = striding_grid(most_chunks, kCopyThreads, launch_);
  grid.blocks.y = copy_count_;
  enqueue<copy_operands>(grid, launch_, copies);
}

LaunchExtras Gemm::next_extras(bool hands_over, bool draws_tickets) {
  LaunchExtras extras = extras_;
  extras_.side_sum_count = 0;
  if (draws_tickets && tickets_used_ == kTicketCounters) flags_are_clear_ = false, tickets_used_ = 0;
  if (draws_tickets) extras.tickets = extras.flags + flag_count_ - ++tickets_used_;
  if (!std::exchange(flags_are_clear_, true)) {
    extras.flags_to_clear = hands_over || draws_tickets ? 0 : flag_count_;
    if (hands_over || draws_tickets) fill_zero(extras.flags, flag_count_ * sizeof(int), launch_);
  }
  return extras;
}

void Gemm::sum_rows_meanwhile(std::initializer_list<RowSum> sums) {
  finish_row_sums();
  bool are_plain = true;
  for (const RowSum& sum : sums) {
    if (!sum.result) continue;
    const MatrixView& source = (extras_.side_sums[extras_.side_sum_count++] = sum).source;
    const bool is_aligned_by_chunks =
        has_aligned_rows(source) && is_aligned(source.data, 16) && source.columns % kChunk == 0;
    const bool fits = source.rows <= kLongestAxis && sum.result.rows * source.columns <= kLongestAxis;
    are_plain &= is_aligned_by_chunks && fits && !sum.groups.axis && !sum.weights &&
                 (source.dtype == dtype_ || source.dtype == LIGHTOP_FLOAT32);
  }
  if (!are_plain) finish_row_sums();
}

void Gemm::finish_row_sums() { enqueue_row_sums(extras_.side_sums, std::exchange(extras_.side_sum_count, 0), launch_); }

bool Gemm::uses_warpgroups([[maybe_unused]] const Product& product) const {
#ifdef __CUDACC__
  return has_warpgroups_ && fits_warpgroups(product, dtype_);
#else
  return false;
#endif
}

void Gemm::multiply(std::initializer_list<Product> products) {
  [[maybe_unused]] Product fast[kMostProducts], small[kMostProducts];
  [[maybe_unused]] int count = 0, small_count = 0;
  for (const Product& given : products) {
    if (!given.result || given.rows() == 0 || given.columns() == 0 || given.groups.count == 0) continue;
    const Product p = with_result_by_rows(given);
    if (kHasTensorCores && has_few_rows(p, dtype_)) {
      small[small_count++] = p;
    } else if (uses_warpgroups(p)) {
      fast[count++] = p;
    } else {
      enqueue<multiply_and_store>(task_grid(Baseline::tasks(p), Baseline::kThreads), launch_, p);
    }
  }
  if constexpr (kHasTensorCores) {
    if (small_count > 0) enqueue_few_rows(small, small_count, dtype_, launch_);
  }
#ifdef __CUDACC__
  if (count > 0) enqueue_by_warpgroups(fast, count);
#endif
  finish_row_sums();
}

}  // namespace lightop::gemm::gpu
