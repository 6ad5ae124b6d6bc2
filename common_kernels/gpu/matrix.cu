#include "gpu/launch.cuh"
#include "gpu/matrix.cuh"

namespace lightop::gpu {
namespace {

constexpr int kChunkSize = 8;
constexpr int kThreads = 256;

// Neighbouring threads take neighbouring chunks of a row, or, with `down_columns`, the same chunk of
// neighbouring rows: whichever reads consecutive memory.
__global__ void __launch_bounds__(kThreads) copy_rows(const __grid_constant__ StridedRows source, Matrix target,
                                                      int64_t rows, int64_t width, bool down_columns) {
  const int64_t row_chunks = ceil_div(width, kChunkSize);
  const int64_t band_rows = down_columns ? kWarpSize : 1, band_chunks = band_rows * row_chunks;
  const int64_t total = ceil_div(rows, band_rows) * band_chunks;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < total; i += int64_t{gridDim.x} * kThreads) {
    const int64_t band = i / band_chunks, within = i - band * band_chunks;
    const int64_t row = down_columns ? band * kWarpSize + within % kWarpSize : band;
    const int64_t column = (down_columns ? within / kWarpSize : within) * kChunkSize;
    if (row >= rows) continue;
    const ElementSet elements = elements_within<kChunkSize>(column, width);
    const auto raw = load_some<kChunkSize>(source.address(row, column), source.dtype, elements, source.column_stride);
    store_some(target.address(row, column), target.dtype, elements, raw);
  }
}

}  // namespace

AsMatrix::AsMatrix(const Tensor& tensor, Launch& launch, Spacing wanted)
    : source_(tensor), matrix_(dense_matrix(tensor)) {
  if (!tensor || tensor.is_dense()) return;
  const StridedRows source(tensor);
  const int64_t rows = tensor.rows(), width = tensor.width();
  const int64_t spacing = rows > 1 ? source.row_offset.spacing() : width;
  const bool stays_spaced = wanted == kEven && source.row_offset.evenly_spaced();
  if (stays_spaced && source.column_stride == 1) {
    matrix_.row_bytes = spacing * float_bytes(source.dtype);
    return;
  }
  // The gradient of a sum is one value, broadcast: one copied row serves for all.
  const bool rows_repeat = stays_spaced && spacing == 0;
  copied_rows_ = rows_repeat ? 1 : rows;
  matrix_.data = launch.take<char>(copied_rows_ * matrix_.row_bytes);
  if (rows_repeat) matrix_.row_bytes = 0;
}

void AsMatrix::prepare(const Launch& launch) const {
  if (copied_rows_ == 0) return;
  const StridedRows source(source_.tensor());
  const int64_t width = source_.tensor().width();
  const bool down_columns = source.column_stride > 1 && source.row_offset.spacing() == 1;
  const Grid grid = striding_grid(copied_rows_ * ceil_div(width, kChunkSize), kThreads, launch);
  enqueue<copy_rows>(grid, launch, source, matrix_, copied_rows_, width, down_columns);
}

}  // namespace lightop::gpu
