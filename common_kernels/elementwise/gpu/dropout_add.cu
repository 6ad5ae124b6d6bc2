// y = dropout(x + bias) + residual on the GPU, and droppath. Backward is the same sweep over grad_y, which also
// sums the bias's gradient in registers.
//
// Every byte moves once, in 16-byte chunks, and one Philox block serves a whole chunk. With a bias a thread keeps its
// columns, and a queue fetches them ahead (elementwise/gpu/pieces.cuh). Dense tensors without one are flat: a block
// takes one short stretch, and draws its masks while its loads are in flight.
#include "elementwise/gpu/pieces.cuh"
#include "elementwise/problem.h"
#include "generated/dropout_add_args.h"
#include "generated/dropout_add_backward_args.h"
#include "gpu/dropout.cuh"

namespace lightop::elementwise::gpu {
namespace {

constexpr int kBlocks = 2;  // on a multiprocessor
constexpr int kAhead = 6;
constexpr int kFlatThreads = 256, kFlatShare = 8;  // elements to a thread

struct Problem {
  Matrix x, y;
  Matrix residual;  // in backward, where to copy x
  Vector bias;
  ColumnSum sum_of_y;
  Masks masks;
  Divisor sample_size;
};

// `first` is the index of the chunk's first element. Most chunks lie in one sample.
template <int kSize>
LIGHTOP_DEVICE void drop_samples(const Problem& p, int64_t first, uint64_t seed, Chunk<kSize>& values) {
  Divisor::Result at = p.sample_size.divide(first);
  Chunk<kSize> path = filled<kSize>(p.masks.sample_multiplier(at.quotient, seed));
#pragma unroll 1
  for (int64_t start = p.sample_size - at.remainder; start < kSize; start += p.sample_size) {
    keep_only((1u << start) - 1, path, p.masks.sample_multiplier(++at.quotient, seed));
  }
  multiply(values, path);
}

template <class Build, bool kIsBackward>
__global__ void __launch_bounds__(kColumnThreads, kBlocks* crowding(Build::kSize))
    drop_and_add(const __grid_constant__ Problem p, const __grid_constant__ Piece piece,
                 const __grid_constant__ ColumnPlan plan, const __grid_constant__ QueuePlan queue_plan) {
  constexpr int kSize = Build::kSize, kDense = 2;  // the layout of the outputs
  __shared__ ColumnBoard<kSize, 1> board;
  const Masks& masks = p.masks;
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    const Matrix* inputs[] = {&p.x, &p.residual};
    const auto strand = walk.strand(Build::spacing(p.x), Build::spacing(p.residual), piece.width);
    ChunkQueue<Build, kAhead, 3, 1, !kIsBackward> queue(queue_plan, strand.reversed(kIsBackward), inputs);
    const uint64_t seed = masks.dropout.seed();
    auto drop = [&](int64_t offset, Chunk<kSize>& values) {
      int64_t first = piece.first_element + offset;
      if (masks.drops_elements) {
        if (masks.global.is_shard)
          first = masks.global.first_element(plan.by_width.divide(offset).quotient) + walk.column;
        apply_dropout(masks.dropout, first, seed, values);
      } else if (masks.drops_samples) {
        drop_samples(p, first, seed, values);
      }
    };

    if constexpr (kIsBackward) {
      Chunk<kSize> totals[1] = {};
      queue.sweep([&](Spot<3> spot, const auto& loaded) {
        Chunk<kSize> values = Build::unpack(p.x, loaded[0]);
        Build::store(p.residual, spot[kDense], values);
        drop(spot[kDense], values);
        add(totals[0], values);
        Build::store(p.y, spot[kDense], values);
      });
      if (p.sum_of_y) piece.leave_partials(&p.sum_of_y, totals, walk, board);
    } else {
      if (p.bias) piece.load_biases(&p.bias, walk, board);
      const Chunk<kSize> bias = p.bias ? board.chunk(0, walk.lane) : Chunk<kSize>{};
      queue.sweep([&](Spot<3> spot, const auto& loaded) {
        Chunk<kSize> values = Build::unpack(p.x, loaded[0]);
        if (p.bias) add(values, bias);
        drop(spot[kDense], values);
        if (p.residual) add(values, Build::unpack(p.residual, loaded[1]));
        Build::store(p.y, spot[kDense], values);
      });
    }
  });
}

// No chunk may span two samples that are dropped whole.
template <class Build, bool kAdds>
__global__ void __launch_bounds__(kFlatThreads)
    drop_flat(const __grid_constant__ Problem p, int64_t elements, Order order) {
  constexpr int kSize = Build::kSize, kChunks = kFlatShare / kSize, kApart = kFlatThreads * kSize;
  const int64_t block = order == Order::kAscending ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const int64_t first = block * (kChunks * kApart) + threadIdx.x * kSize;
  const int left = min(elements - first, int64_t{kChunks * kApart});
  auto for_each_chunk = [&](auto body) {
    unrolled<kChunks>([&](int c) {
      if (c * kApart < left) body(c, first + c * kApart);
    });
  };
  RawChunk<kSize> xs[kChunks], residuals[kChunks];
  for_each_chunk([&](int c, int64_t at) {
    xs[c] = Build::load(p.x, at);
    if (kAdds) residuals[c] = Build::load(p.residual, at);
  });

  const Masks& masks = p.masks;
  const uint64_t seed = masks.dropout.seed();
  for_each_chunk([&](int c, int64_t at) {
    Chunk<kSize> values = Build::unpack(p.x, xs[c]);
    if (masks.drops_elements) {
      apply_dropout(masks.dropout, at, seed, values);
    } else if (masks.drops_samples) {
      multiply(values, filled<kSize>(masks.sample_multiplier(p.sample_size.divide(at).quotient, seed)));
    }
    if (kAdds) add(values, Build::unpack(p.residual, residuals[c]));
    Build::store(p.y, at, values);
  });
}

// Returns false if it has done nothing.
template <bool kIsBackward>
bool try_flat(const Problem& p, const Tensor& x, const Launch& launch) {
  const bool needs_columns = p.bias || p.sum_of_y || (p.masks.drops_elements && p.masks.global.is_shard);
  if (needs_columns || (kIsBackward && p.residual) || !have_no_gaps({p.x, p.y, p.residual}, x.width())) return false;
  auto one_row = [](const Matrix& matrix) { return Matrix{matrix.data, 0, matrix.dtype}; };
  const int64_t run = p.masks.drops_samples ? int64_t{p.sample_size} : x.elements();
  const int chunk_size = widest_chunk(run, {one_row(p.x), one_row(p.y), one_row(p.residual)});
  const int64_t blocks = ceil_div(x.elements(), kFlatThreads * kFlatShare);
  if (chunk_size == 1 || blocks > most_blocks(kFlatThreads)) return false;
  const Grid grid{dim3(blocks), dim3(kFlatThreads)};
  const Order order = kIsBackward ? Order::kDescending : Order::kAscending;
  with_chunk_build(chunk_size, p.x.dtype, [&](auto build) {
    using Build = decltype(build);
    if constexpr (Build::kSize > 1) {
      if (p.residual) return enqueue<drop_flat<Build, true>>(grid, launch, p, x.elements(), order);
      enqueue<drop_flat<Build, false>>(grid, launch, p, x.elements(), order);
    }
  });
  return true;
}

Divisor sample_size_of(const Tensor& x) { return Divisor(x.rank() > 0 ? x.elements() / x.size(0) : 1); }

Pieces pieces_for(const Problem& p, const Tensor& x, bool has_bias, const Launch& launch) {
  const int blocks = kBlocks * device_of(launch).multiprocessors;
  const bool needs_rows = p.masks.drops_elements && p.masks.global.is_shard;
  if (needs_rows || !have_no_gaps({p.x, p.y, p.residual}, x.width()))
    return Pieces::as_they_are(x.rows(), x.width(), blocks);
  return Pieces::folded(x.elements(), has_bias ? x.width() : 1, blocks);
}

// Returns the number of partial rows.
template <bool kIsBackward>
int64_t enqueue_pieces(const Problem& whole, const Pieces& pieces, const Launch& launch) {
  return pieces.enqueue_each([&](const Piece& piece) {
    Problem p = whole;
    p.x = piece.of(p.x), p.y = piece.of(p.y), p.residual = piece.of(p.residual);
    int chunk_size = widest_chunk(piece.width, {p.x, p.y, p.residual});
    const bool offsets_masks = p.masks.drops_elements && p.masks.global.is_shard;
    if (offsets_masks && !p.masks.global.first_element.congruent(piece.width, chunk_size)) chunk_size = 1;
    const ColumnPlan plan = piece.plan(chunk_size);
    const QueuePlan queue(chunk_size, kColumnThreads, !kIsBackward && p.residual ? 2 : 1, plan.most_steps(), kAhead);
    with_chunk_build(chunk_size, p.x.dtype, [&](auto build) {
      enqueue<drop_and_add<decltype(build), kIsBackward>>(grid_for(plan, queue.bytes), launch, p, piece, plan, queue);
    });
    return plan;
  });
}

}  // namespace

void dropout_add(const DropoutAddArgs& args, Launch& launch) {
  const Masks masks(args, args.x, launch.context(), /*whole_rows=*/false);
  if (args.x.elements() == 0) return;
  const AsMatrix x(args.x, launch), residual(args.residual, launch);
  if (launch.sizing()) return;

  x.prepare(launch), residual.prepare(launch);
  const Problem p{x.matrix(), dense_matrix(args.y),  residual.matrix(), Vector(args.bias), {},
                  masks,      sample_size_of(args.x)};
  if (try_flat<false>(p, args.x, launch)) return;
  enqueue_pieces<false>(p, pieces_for(p, args.x, static_cast<bool>(args.bias), launch), launch);
}

void dropout_add_backward(const DropoutAddBackwardArgs& args, Launch& launch) {
  const Masks masks(args, args.grad_y, launch.context(), /*whole_rows=*/false);
  if (args.grad_y.elements() == 0) return fill_zero(args.grad_bias, launch);
  if (!args.grad_x && !args.grad_bias && !args.grad_residual) return;
  const AsMatrix grad_y(args.grad_y, launch);
  Problem p{grad_y.matrix(), dense_matrix(args.grad_x),  dense_matrix(args.grad_residual), Vector(Tensor()), {},
            masks,           sample_size_of(args.grad_y)};
  const Pieces pieces = pieces_for(p, args.grad_y, static_cast<bool>(args.grad_bias), launch);
  p.sum_of_y = ColumnSum(args.grad_bias, pieces.max_partial_rows(), launch);
  if (launch.sizing()) return;

  grad_y.prepare(launch);
  if (try_flat<true>(p, args.grad_y, launch)) return;
  finish_column_sums({p.sum_of_y}, enqueue_pieces<true>(p, pieces, launch), args.grad_y.width(), launch);
}

}  // namespace lightop::elementwise::gpu
