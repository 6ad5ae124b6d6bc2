// y = dropout(x + bias) + residual on the GPU, and droppath. Backward is the same sweep over grad_y, which also
// sums the bias's gradient in registers.
//
// Every byte moves once, in 16-byte chunks with several in flight (elementwise/pieces.cuh), and one Philox block
// serves a whole chunk.
#include "elementwise/pieces.cuh"
#include "elementwise/problem.h"
#include "generated/dropout_add_args.h"
#include "generated/dropout_add_backward_args.h"
#include "gpu/dropout.cuh"

namespace lightop::gpu {
namespace {

constexpr int kBlocks = 3;  // on a multiprocessor, at 80 registers

struct Problem {
  Matrix x, y;
  Matrix residual;  // in backward, where to copy x
  Vector bias;
  ColumnSum sum_of_y;
  ElementMasks masks;
};

template <class Build, bool kIsBackward>
__global__ void __launch_bounds__(kColumnThreads, kBlocks)
    drop_and_add(const __grid_constant__ Problem p, const __grid_constant__ Piece piece,
                 const __grid_constant__ ColumnPlan plan) {
  constexpr int kSize = Build::kSize, kInFlight = kIsBackward ? 4 : 3;
  struct Loaded {
    typename Build::Raw x, residual;
  };
  const ElementMasks& masks = p.masks;
  const uint64_t seed = masks.dropout.seed();
  for_each_walk(plan, [&](const ColumnWalk& walk) {
    auto drop = [&](int64_t row, Chunk<kSize>& values) {
      if (masks.drops_samples) {
        const int64_t sample = piece.is_recut ? row : row / masks.global.rows_per_sample;
        multiply(values, filled<kSize>(masks.dropout.multiplier(masks.global.first_sample + sample, seed)));
      } else if (masks.drops_elements) {
        const int64_t first =
            masks.global.is_shard ? masks.global.first_element(row) : piece.first_element + row * piece.width;
        apply_dropout(masks.dropout, first + walk.column, seed, values);
      }
    };
    auto load = [&](int64_t row) {
      Loaded loaded{Build::load(p.x, row, walk.column)};
      if (!kIsBackward && p.residual) loaded.residual = Build::load(p.residual, row, walk.column);
      return loaded;
    };

    if constexpr (kIsBackward) {
      Chunk<kSize> total{};
      walk.for_each_row<kInFlight, Order::kDescending>(load, [&](int64_t row, const Loaded& loaded) {
        Chunk<kSize> values = Build::unpack(p.x, loaded.x);
        Build::store(p.residual, row, walk.column, values);
        drop(row, values);
        add(total, values);
        Build::store(p.y, row, walk.column, values);
      });
      piece.leave_partial(p.sum_of_y, walk, total);
    } else {
      const Chunk<kSize> bias = piece.load_bias<kSize>(p.bias, walk);
      walk.for_each_row<kInFlight>(load, [&](int64_t row, const Loaded& loaded) {
        Chunk<kSize> values = Build::unpack(p.x, loaded.x);
        if (p.bias) add(values, bias);
        drop(row, values);
        if (p.residual) add(values, Build::unpack(p.residual, loaded.residual));
        Build::store(p.y, row, walk.column, values);
      });
    }
  });
}

Pieces pieces_for(const Problem& p, const Tensor& x, bool has_bias, const Launch& launch) {
  const int blocks = kBlocks * device_of(launch).multiprocessors;
  const bool dense = have_no_gaps({p.x, p.y, p.residual}, x.width());
  if (dense && p.masks.drops_samples) return Pieces::recut(x.size(0), x.elements() / x.size(0), blocks);
  if (dense && !p.masks.global.is_shard) return Pieces::folded(x.elements(), has_bias ? x.width() : 1, blocks);
  return Pieces::as_they_are(x.rows(), x.width(), blocks);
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
    with_chunk_build(chunk_size, p.x.dtype, [&](auto build) {
      enqueue<drop_and_add<decltype(build), kIsBackward>>(grid_for(plan), launch, p, piece, plan);
    });
    return plan;
  });
}

}  // namespace

void dropout_add(const DropoutAddArgs& args, Launch& launch) {
  const ElementMasks masks(args, args.x, launch.context());
  if (args.x.elements() == 0) return;
  const AsMatrix x(args.x, launch), residual(args.residual, launch);
  if (launch.sizing()) return;

  x.prepare(launch), residual.prepare(launch);
  const Problem p{x.matrix(), dense_matrix(args.y), residual.matrix(), Vector(args.bias), {}, masks};
  enqueue_pieces<false>(p, pieces_for(p, args.x, static_cast<bool>(args.bias), launch), launch);
}

void dropout_add_backward(const DropoutAddBackwardArgs& args, Launch& launch) {
  const ElementMasks masks(args, args.grad_y, launch.context());
  if (args.grad_y.elements() == 0) return launch.sizing() ? void() : fill_zero(args.grad_bias, launch);
  if (!args.grad_x && !args.grad_bias && !args.grad_residual) return;
  const AsMatrix grad_y(args.grad_y, launch);
  Problem p{grad_y.matrix(), dense_matrix(args.grad_x), dense_matrix(args.grad_residual), Vector(Tensor()), {}, masks};
  const Pieces pieces = pieces_for(p, args.grad_y, static_cast<bool>(args.grad_bias), launch);
  p.sum_of_y = ColumnSum(args.grad_bias, pieces.max_partial_rows(), launch);
  if (launch.sizing()) return;

  grad_y.prepare(launch);
  finish_column_sums({p.sum_of_y}, enqueue_pieces<true>(p, pieces, launch), args.grad_y.width(), launch);
}

}  // namespace lightop::gpu
