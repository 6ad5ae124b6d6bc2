// grad_x = grad_y @ weights, for packed weights.
//
// This sum runs over the channels, each with scales of its own, so they cannot wait until after it. One pass writes the
// weights to the workspace, scaled, transposed and in grad_y's dtype, and a plain product follows. Training has so many
// rows that the pass costs little, and no float weights outlive the call.
#include "generated/quantized_linear_backward_args.h"
#include "quant_gemm/gpu/packed_product.h"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kThreads = 256;

struct Unpacking {
  // A thread takes 8 positions of 8 channels: a word of nibbles from each, or two words of bytes.
  static constexpr int kPositions = 8, kChannels = 8, kStepThreads = kStepDepth / kPositions;

  LIGHTOP_DEVICE int position(int step, int part, int i) const {
    return step * kStepDepth + (has_nibbles ? position_of_nibble(part, i) : part * kPositions + i);
  }

  // All eight positions lie in one group.
  LIGHTOP_DEVICE Chunk<kPositions> values(int64_t slab, int channel, int step, int part) const {
    const char* record = records + (slab * groups + (position(step, part, 0) >> group_shift)) * record_bytes;
    const float scale = unpack(load_whole<1>(record + channel * float_bytes(scale_dtype), scale_dtype), scale_dtype)[0];
    uint32_t words[2];
    Chunk<kPositions> chunk;
    if (has_nibbles) {
      const int zero =
          has_zero_points ? static_cast<uint8_t>(record[record_bytes - kSlabChannels + channel]) : kNibbleOffset;
      load_words<1>(weights + (((slab * steps + step) * kSlabChannels + channel) * kStepThreads + part) * 4, words);
      unrolled<kPositions>([&](int i) { chunk[i] = (static_cast<int>(words[0] >> 4 * i & 15) - zero) * scale; });
    } else {
      load_words<2>(weights + ((slab * kSlabChannels + channel) * steps + step) * kStepDepth + part * kPositions,
                    words);
      unrolled<kPositions>([&](int i) {
        const uint32_t byte = words[i / 4] >> 8 * (i % 4);
        chunk[i] = (is_fp8 ? fp8_value(byte) : static_cast<int8_t>(byte)) * scale;
      });
    }
    return chunk;
  }

  const char *weights, *records;
  const int* order;
  int slabs, steps, groups, group_shift, record_bytes, in_channels;
  Dtype scale_dtype;
  bool has_nibbles, has_zero_points, is_fp8;
  Matrix transposed;
};

constexpr int kLineThreads = 8, kTaskChannels = kThreads / Unpacking::kStepThreads * Unpacking::kChannels;

// Eight neighbouring threads take neighbouring channels, so that their stores fill a cache line.
__global__ void __launch_bounds__(kThreads) unpack_transposed(const __grid_constant__ Unpacking u, int64_t tasks) {
  using U = Unpacking;
  const int part = threadIdx.x / kLineThreads % U::kStepThreads;
  const int octet = threadIdx.x / (kLineThreads * U::kStepThreads) * kLineThreads + threadIdx.x % kLineThreads;
  const int columns = ceil_div(u.slabs * kSlabChannels, kTaskChannels);
  for_each_block_task(tasks, [&](int64_t task) {
    const int step = task / columns, first = task % columns * kTaskChannels + octet * U::kChannels;
    if (first >= u.slabs * kSlabChannels) return;
    Chunk<U::kChannels> rows[U::kPositions];
    unrolled<U::kChannels>([&](int c) {
      const auto values = u.values(first / kSlabChannels, first % kSlabChannels + c, step, part);
      unrolled<U::kPositions>([&](int i) { rows[i][c] = values[i]; });
    });
    unrolled<U::kPositions>([&](int i) {
      const int position = u.position(step, part, i), row = u.order ? u.order[position] : position;
      if (row < 0 || row >= u.in_channels) return;
      store_whole(u.transposed.address(row, first), u.transposed.dtype, pack(rows[i], u.transposed.dtype));
    });
  });
}

// y = a @ b^T in float32, which tensor cores lack. A block takes a square tile, and each of its 16 by 16 threads every
// 16th row and column of that.
constexpr int kSide = 16, kOwn = 8, kTile = kSide * kOwn;

__global__ void __launch_bounds__(kThreads)
    multiply_float32(Matrix a, Matrix b, Matrix y, int rows, int columns, int depth) {
  __shared__ float tiles[2][kTile][kSide + 1];
  const int across = threadIdx.x % kSide, down = threadIdx.x / kSide, tile_columns = ceil_div(columns, kTile);
  for_each_block_task(int64_t{ceil_div(rows, kTile)} * tile_columns, [&](int64_t task) {
    const int first_row = task / tile_columns * kTile, first_column = task % tile_columns * kTile;
    float sums[kOwn][kOwn] = {};
#pragma unroll 1
    for (int first = 0; first < depth; first += kSide) {
      auto element = [&](const Matrix& matrix, int row, int count) {
        return row < count && first + across < depth
                   ? *reinterpret_cast<const float*>(matrix.address(row, first + across))
                   : 0;
      };
      __syncthreads();
      unrolled<kOwn>([&](int i) {
        const int row = i * kSide + down;
        tiles[0][row][across] = element(a, first_row + row, rows);
        tiles[1][row][across] = element(b, first_column + row, columns);
      });
      __syncthreads();
#pragma unroll 4
      for (int at = 0; at < kSide; ++at) {
        unrolled<kOwn * kOwn>([&](int i) {
          sums[i / kOwn][i % kOwn] += tiles[0][i / kOwn * kSide + down][at] * tiles[1][i % kOwn * kSide + across][at];
        });
      }
    }
    unrolled<kOwn * kOwn>([&](int i) {
      const int row = first_row + i / kOwn * kSide + down, column = first_column + i % kOwn * kSide + across;
      if (row < rows && column < columns)
        store_whole(y.address(row, column), y.dtype, pack(Chunk<1>{sums[i / kOwn][i % kOwn]}, y.dtype));
    });
  });
}

void enqueue_unpacking(const Experts& weights, Matrix transposed, const Launch& launch) {
  Unpacking u{weights.weight.data(), weights.scales.data(), weights.order.data<int>()};
  u.slabs = weights.slabs(), u.steps = weights.steps(), u.groups = weights.groups(),
  u.group_shift = weights.group_size ? __builtin_ctz(weights.group_size) : 31;
  u.record_bytes = weights.record_bytes(), u.in_channels = weights.in_channels, u.scale_dtype = weights.scale_dtype;
  u.has_nibbles = weights.bits == 4, u.has_zero_points = weights.has_zero_points, u.is_fp8 = weights.is_fp8;
  u.transposed = transposed;
  if (u.order) fill_zero(transposed.data, u.in_channels * transposed.row_bytes, launch);  // it may leave some out
  const int64_t tasks = weights.steps() * ceil_div(weights.slabs() * kSlabChannels, kTaskChannels);
  enqueue<unpack_transposed>(task_grid(tasks, kThreads), launch, u, tasks);
}

}  // namespace

void quantized_linear_backward(const QuantizedLinearBackwardArgs& args, Launch& launch) {
  if (!args.grad_x || args.grad_x.elements() == 0) return;
  const Experts weights = Experts::of(args);
  const Dtype dtype = args.grad_y.dtype();
  const int64_t rows = args.grad_y.rows(), pitch = weights.slabs() * kSlabChannels * float_bytes(dtype);
  require_readable(weights, launch);
  require_product_extents({rows, pitch});
  const AsMatrix incoming(args.grad_y, launch, AsMatrix::kDense);
  const Matrix transposed{launch.take<char>(weights.in_channels, pitch), pitch, dtype},
      grad_x = dense_matrix(args.grad_x);
  if (launch.sizing()) return;

  incoming.prepare(launch);
  enqueue_unpacking(weights, transposed, launch);
  const int ins = weights.in_channels, outs = weights.out_channels;
  if (dtype == LIGHTOP_FLOAT32) {
    const Grid grid = task_grid(ceil_div(rows, kTile) * ceil_div(ins, kTile), kThreads);
    return enqueue<multiply_float32>(grid, launch, incoming.matrix(), transposed, grad_x, static_cast<int>(rows), ins,
                                     outs);
  }
  Product p{};
  p.form = dtype == LIGHTOP_FLOAT16 ? Form::kFloat16 : Form::kBfloat16;
  p.rows = {incoming.matrix().data, incoming.matrix().row_bytes}, p.weights = {transposed.data, pitch};
  p.row_count = rows, p.channels = p.expert_channels = p.weight_rows = ins;
  p.row_bytes = outs * float_bytes(dtype), p.steps = ceil_div(p.row_bytes, kTileRowBytes);
  p.y = grad_x;
  enqueue_dense_product(p, launch);
}

}  // namespace lightop::quant_gemm::gpu
