// Softmax on the GPU for 16-bit rows that part of a warp can hold. softmax/problem.h has the formulas.
//
// Such rows are bound by instructions, not by memory. So a block takes a few rows once, with no ring to turn, and many
// blocks hide one another's waits. Backward goes last to first, to find the rows that were written last still in L2.
#include "gpu/chunk_build.cuh"
#include "softmax/gpu/gradient.cuh"
#include "softmax/gpu/logits.cuh"
#include "softmax/gpu/short_rows.cuh"

namespace lightop::softmax::gpu {
namespace {

// For how many blocks a multiprocessor has registers, when each thread holds so many values.
constexpr int resident_blocks(int values) { return values <= 16 ? 5 : values <= 40 ? 4 : 3; }

template <class Rows>
LIGHTOP_DEVICE void load_flags(const Attention& attention, const Rows& rows,
                               HiddenKeys<Rows::kSize> (&flags)[Rows::kChunks]) {
  constexpr int kSize = Rows::kSize, kChunks = Rows::kChunks;
  if (!attention.masked_out) return;
  const char* const keys = mask_row(attention, rows.row());
  if constexpr (Rows::kAligned) {
    unrolled<kChunks>([&](int c) {
      if (rows.owned(c)) load_words<kSize / 4>(keys + rows.column(c), flags[c].words);
    });
  } else {
    // Two words cover a chunk, but near the mask's ends they may lie outside it. All chunks are equally misaligned.
    const int skipped = reinterpret_cast<uintptr_t>(keys) % 4;
    auto words = [&](int c) { return reinterpret_cast<const uint32_t*>(keys - skipped + rows.column(c)); };
    const int last_column = rows.owned(kChunks - 1) ? rows.column(kChunks - 1) : rows.column(kChunks - 2);
    if (attention.mask_extent.holds(words(0), last_column - rows.column(0) + 8)) {
      unrolled<kChunks>([&](int c) {
        if (rows.owned(c)) flags[c].words[0] = __funnelshift_r(words(c)[0], words(c)[1], 8 * skipped);
      });
    } else {
      unrolled<kChunks>([&](int c) { flags[c] = load_each_flag<kSize>(keys + rows.column(c), rows.owned(c), 1); });
    }
  }
}

template <class Rows>
__global__ void __launch_bounds__(kShortRowThreads, resident_blocks(Rows::kSize* Rows::kChunks))
    softmax_short_rows(const __grid_constant__ SoftmaxForward p) {
  constexpr int kSize = Rows::kSize, kChunks = Rows::kChunks;
  const Rows rows({static_cast<int>(p.rows), static_cast<int>(p.width), Order::kAscending}, {&p.x});
  const Dropout& dropout = p.attention.dropout;
  const uint64_t seed = dropout.seed();
  HiddenKeys<kSize> flags[kChunks] = {};
  load_flags(p.attention, rows, flags);
  typename Rows::Values inputs[1];
  auto& z = inputs[0];
  rows.read(dropout, seed, inputs);
  RowLogits<kSize, int>(p.attention, rows.row(), p.width).build(rows, flags, z);

  float maximum = kLowestMaximum, sum = 0;
  unrolled<kChunks>([&](int c) { maximum = fmaxf(maximum, largest(z[c])); });
  maximum = max_over_lanes(blockDim.x, maximum);
  unrolled<kChunks>([&](int c) { unrolled<kSize>([&](int i) { z[c][i] -= maximum; }); });
  if (p.logarithm) {
    unrolled<kChunks>([&](int c) { unrolled<kSize>([&](int i) { sum += Math::exp(z[c][i]); }); });
    sum_over_lanes(blockDim.x, sum);
    const float log_sum = logf(sum);
    unrolled<kChunks>([&](int c) { add(z[c], filled<kSize>(-log_sum)); });
  } else {
    unrolled<kChunks>([&](int c) { unrolled<kSize>([&](int i) { sum += z[c][i] = Math::exp(z[c][i]); }); });
    sum_over_lanes(blockDim.x, sum);
    const float inverse = p.inverse_of(sum);
    if (p.stats && threadIdx.x == 0 && rows.has_row()) {
      float* stats = p.stats + 2u * rows.row();
      stats[0] = maximum, stats[1] = inverse;
    }
    unrolled<kChunks>([&](int c) { multiply(z[c], filled<kSize>(inverse * dropout.kept_scale)); });
  }
  rows.write(p.y, dropout, seed, z);
}

// With statistics it works the probabilities out again from x. Otherwise they are y.
template <class Rows>
__global__ void __launch_bounds__(kShortRowThreads, resident_blocks(2 * Rows::kSize * Rows::kChunks))
    softmax_backward_short_rows(const __grid_constant__ SoftmaxBackward p) {
  constexpr int kSize = Rows::kSize, kChunks = Rows::kChunks;
  const Rows rows({static_cast<int>(p.rows), static_cast<int>(p.width), Order::kDescending}, {&p.saved, &p.grad_y});
  const Dropout& dropout = p.attention.dropout;
  const uint64_t seed = dropout.seed();
  float2 stats{};
  if (p.stats) {
    const auto* saved = reinterpret_cast<const float*>(p.stats.address(rows.row(), 0));
    stats = {saved[0], saved[1]};
  }
  HiddenKeys<kSize> flags[kChunks] = {};
  load_flags(p.attention, rows, flags);
  typename Rows::Values inputs[2];
  auto &probabilities = inputs[0], &g = inputs[1];
  rows.read(dropout, seed, inputs);
  if (p.stats) {
    RowLogits<kSize, int>(p.attention, rows.row(), p.width).build(rows, flags, probabilities);
    unrolled<kChunks>([&](int c) {
      unrolled<kSize>([&](int i) { probabilities[c][i] = Math::exp(probabilities[c][i] - stats.x) * stats.y; });
    });
  }

  auto differentiate = [&](bool logarithm) {
    float sum = 0;
    unrolled<kChunks>([&](int c) { sum += projection(logarithm, probabilities[c], g[c]); });
    sum_over_lanes(blockDim.x, sum);
    unrolled<kChunks>([&](int c) { g[c] = logit_gradient(logarithm, probabilities[c], g[c], filled<kSize>(sum)); });
  };
  p.logarithm ? differentiate(true) : differentiate(false);
  if (p.grad_logits && rows.has_row()) {
    unrolled<kChunks>([&](int c) {
      Chunk<kSize> grad = g[c];
      multiply(grad, filled<kSize>(dropout.kept_scale));
      char* const target = p.grad_logits.address(rows.row(), rows.column(c));
      if (!Rows::kAligned) return store_each(target, LIGHTOP_FLOAT32, rows.owned(c), pack(grad, LIGHTOP_FLOAT32));
      if (rows.owned(c)) store_whole(target, LIGHTOP_FLOAT32, pack(grad, LIGHTOP_FLOAT32));
    });
  }
  if (!p.grad_x) return;
  unrolled<kChunks>([&](int c) { multiply(g[c], filled<kSize>(dropout.kept_scale * p.attention.scale)); });
  rows.write(p.grad_x, Dropout(), 0, g);
}

// Whether a mask's or a bias's keys are adjacent and, where the width suits aligned chunks, aligned.
bool has_plain_rows(const StridedRows& tensor, int64_t width, int alignment) {
  if (!tensor) return true;
  const bool is_staged = width % kAlignedChunkSize != 0;
  return tensor.column_stride == 1 &&
         (is_staged || (is_aligned(tensor.data, alignment) && tensor.row_offset.congruent(width, kAlignedChunkSize)));
}

template <class Problem>
bool suits_short_rows(const Problem& p, Matrices activations) {
  // Row numbers are 32-bit, and a block has at least 8 rows.
  constexpr int64_t kMostRows = std::min(int64_t{1} << 30, 8 * most_blocks(kShortRowThreads));
  // A probability is rescaled before it is dropped, which must not overflow float16.
  constexpr float kMostKeptScale = 1 << 15;
  const Attention& attention = p.attention;
  const Dtype dtype = uniform_dtype(activations), bias_dtype = attention.bias.dtype;
  auto is_dense = [&](const Matrix& m) { return !m || (is_aligned(m.data, 16) && m.row_bytes == 2 * p.width); };
  return p.rows <= kMostRows && dtype != kMixedDtypes &&
         std::all_of(activations.begin(), activations.end(), is_dense) &&
         has_plain_rows(attention.masked_out, p.width, kAlignedChunkSize) &&
         has_plain_rows(attention.bias, p.width, 16) &&
         (!attention.bias || bias_dtype == dtype || bias_dtype == LIGHTOP_FLOAT32) &&
         !(attention.dropout.active && attention.global.is_shard) && attention.dropout.kept_scale <= kMostKeptScale;
}

template <class Rows>
void enqueue_rows(const Grid& grid, const SoftmaxForward& p, const Launch& launch) {
  enqueue<softmax_short_rows<Rows>>(grid, launch, p);
}

template <class Rows>
void enqueue_rows(const Grid& grid, const SoftmaxBackward& p, const Launch& launch) {
  enqueue<softmax_backward_short_rows<Rows>>(grid, launch, p);
}

// A lane should hold many chunks, so that few instructions go to what a row needs once, but it has registers for only
// so many. A small problem is better spread over more lanes.
int lanes_for(int64_t rows, int chunks, int most_chunks, const Launch& launch) {
  constexpr int kFewChunks = 4;
  const int lanes = next_power_of_two(ceil_div(chunks, most_chunks));
  const bool is_small = rows * lanes < 2 * kShortRowThreads * device_of(launch).multiprocessors;
  return is_small && lanes < kMostShortRowLanes && chunks > kFewChunks * lanes ? 2 * lanes : lanes;
}

template <int kInputs, class Problem>
bool try_rows(const Problem& p, Matrices activations, const Launch& launch) {
  const bool aligned = p.width % kAlignedChunkSize == 0;
  const int size = aligned ? kAlignedChunkSize : kStagedChunkSize, most_chunks = aligned ? 3 : 7;
  // Staging the longest rows pays only where logits take many instructions to build.
  const int most_lanes = aligned || p.builds_logits() ? kMostShortRowLanes : kMostShortRowLanes / 2;
  if (p.width <= kStagedChunkSize || p.width > most_lanes * most_chunks * size) return false;
  if (!suits_short_rows(p, activations)) return false;

  const int width = p.width, chunks = ceil_div(width, size), lanes = lanes_for(p.rows, chunks, most_chunks, launch);
  const int own_chunks = std::max(ceil_div(chunks, lanes), 2), block_rows = kShortRowThreads / lanes;
  const Grid grid{dim3(ceil_div(p.rows, block_rows)), dim3(lanes, block_rows),
                  aligned ? 0 : kInputs * 2 * block_rows * width};
  with_constant<Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(uniform_dtype(activations), [&](auto dtype) {
    constexpr Dtype kDtype = decltype(dtype)::value;
    if (aligned) {
      with_constant<2, 3>(own_chunks, [&](auto count) {
        enqueue_rows<AlignedRows<kDtype, decltype(count)::value, kInputs>>(grid, p, launch);
      });
    } else {
      with_constant<2, 3, 4, 5, 6, 7>(own_chunks, [&](auto count) {
        enqueue_rows<StagedRows<kDtype, decltype(count)::value, kInputs>>(grid, p, launch);
      });
    }
  });
  return true;
}

}  // namespace

bool try_short_rows(const SoftmaxForward& p, const Launch& launch) { return try_rows<1>(p, {p.x, p.y}, launch); }

bool try_short_rows(const SoftmaxBackward& p, const Launch& launch) {
  return try_rows<2>(p, {p.saved, p.grad_y, p.grad_x}, launch);
}

}  // namespace lightop::softmax::gpu
