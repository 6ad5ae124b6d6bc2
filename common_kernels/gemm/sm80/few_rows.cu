// Products of a few rows, as in decoding. They only have to read B at the speed of memory, from the first microsecond.
//
// A block takes 8 rows of B, and its warps share out the depth. Both operands go straight from memory into the
// fragments of mma.sync, a chunk to a lane. That shuffles the depth, but alike for both. The four lanes of a fragment's
// row would read half a cache line, which costs a tenth of the speed. So each row of an operand fills two rows of its
// fragment, with the two halves of a line, and only the products of matching halves are kept.
#include "gemm/gpu/gemm.cuh"
#include "gpu/ptx.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gemm::gpu {
namespace {

constexpr int kBlockColumns = 8, kMostWarps = 16;
constexpr int kLineLanes = 8, kLine = kLineLanes * kChunk, kLinesAtOnce = 4;
static_assert(kFewRows == kWarpSize / kLineLanes && kFewRows * kBlockColumns == kWarpSize);

struct Part {
  MatrixView a, b, bias, result;
  int end_block;
};

struct Parts {
  Part items[kMostProducts];
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2) multiply_few_rows(const __grid_constant__ Parts parts) {
  __shared__ float totals[kMostWarps][kFewRows][kBlockColumns];
  int index = 0;
  while (blockIdx.x >= parts.items[index].end_block) ++index;
  const Part& part = parts.items[index];
  const int first_column = (blockIdx.x - (index ? parts.items[index - 1].end_block : 0)) * kBlockColumns;
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize, depth = part.b.columns;
  const int own = lane_id() / kLineLanes, within_line = lane_id() % kLineLanes * kChunk;
  const int first = warp * kLine * kLinesAtOnce, lap = warps * kLine * kLinesAtOnce;
  auto chunk_of = [&](const MatrixView& matrix, int row) {
    return matrix.data + 2 * (min(int64_t{row}, matrix.rows - 1) * matrix.row_stride + first + within_line);
  };
  // The chunks take 48 of a thread's 64 registers. So these advance, and leave nothing else to be kept.
  const char* places[] = {chunk_of(part.b, first_column + own), chunk_of(part.b, first_column + own + kFewRows),
                          chunk_of(part.a, own)};
  ptx::await_previous_kernel();

  float sums[4] = {};
#pragma unroll 1
  for (int left = depth - first; left > 0; left -= lap) {
    uint4 chunks[kLinesAtOnce][3] = {};
    unrolled<kLinesAtOnce>([&](int i) {
      if (i * kLine + within_line >= left) return;
      unrolled<3>([&](int j) {
        const auto* const chunk = reinterpret_cast<const uint4*>(places[j] + 2 * i * kLine);
        chunks[i][j] = j < 2 ? __ldcs(chunk) : *chunk;  // B is read once
      });
    });
    unrolled<3>([&](int j) { places[j] += 2 * lap; });
    unrolled<kLinesAtOnce>([&](int i) {
      const auto& [upper, lower, a] = chunks[i];
      ptx::multiply_add<kDtype>(sums, {upper.x, lower.x, upper.y, lower.y}, {a.x, a.y});
      ptx::multiply_add<kDtype>(sums, {upper.z, lower.z, upper.w, lower.w}, {a.z, a.w});
    });
  }

  // A lane has the products of one half with both. Those of the other half are four lanes away.
  const bool has_second_half = lane_id() & 4;
  float kept[] = {has_second_half ? sums[1] : sums[0], has_second_half ? sums[3] : sums[2]};
  unrolled<2>([&](int i) { kept[i] += __shfl_xor_sync(kWholeWarp, kept[i], 4); });
  totals[warp][lane_id() % 4][own + has_second_half * kFewRows] = has_second_half ? kept[1] : kept[0];
  __syncthreads();
  const int row = threadIdx.x / kBlockColumns, within = threadIdx.x % kBlockColumns, column = first_column + within;
  if (row >= part.a.rows || column >= part.b.rows) return;
  Chunk<1> total{};
  if (part.bias) total = unpack(load_whole<1>(part.bias.address(0, column), part.bias.dtype), part.bias.dtype);
  for (int each = 0; each < warps; ++each) total[0] += totals[each][row][within];
  store_whole(part.result.address(row, column), part.result.dtype, pack(total, part.result.dtype));
}

}  // namespace

void enqueue_few_rows(const Product* products, int count, Dtype dtype, const Launch& launch) {
  Parts parts{};
  int blocks = 0;
  for (int i = 0; i < count; ++i) {
    const Product& p = products[i];
    parts.items[i] = {p.terms[0].a, p.terms[0].b, p.bias, p.result, blocks += ceil_div(p.columns(), kBlockColumns)};
  }
  const int warps = std::clamp<int64_t>(ceil_div(parts.items[0].b.columns, kLine * kLinesAtOnce), 1, kMostWarps);
  const Grid grid{dim3(blocks), dim3(warps * kWarpSize), 0, 1, has_warpgroups(launch)};
  with_constant<LIGHTOP_FLOAT16, LIGHTOP_BFLOAT16>(
      dtype, [&](auto each) { enqueue<multiply_few_rows<decltype(each)::value>>(grid, launch, parts); });
}

}  // namespace lightop::gemm::gpu
