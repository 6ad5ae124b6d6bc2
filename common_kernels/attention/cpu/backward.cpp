// Attention's gradients on the CPU. attention/problem.h has the formulas.
//
// Every sum has one owner, so its order does not depend on the threads. One sweep gives each of a sample's k and v
// heads, with the queries that read it, to a task. It makes the gradients of q, k and v, and that sample's share of
// relative_bias's. A bias may be shared in any way, so its gradient has a sweep of its own, by tiles of the bias.
// That makes the logits' gradients again, unless the keys fit one tile and so the first sweep can afford to keep them.
#include <utility>

#include "attention/cpu/tiles.h"

namespace lightop::attention::LIGHTOP_ISA {
namespace {

struct Targets {
  AttentionGradients grads;
  HeadRows bias;
  float* relative_shares;  // [batch, heads, offsets], or null
  float* kept_logits;      // their gradients as [batch, heads, queries, keys], or null
};

Matrix kept_rows(const AttentionProblem& problem, float* kept_logits, const Block& block) {
  const Matrix all{kept_logits, round_up(problem.keys, kLanes)};
  return all.from_row((block.sample * problem.heads + block.head) * problem.queries + block.queries.first);
}

// Makes a block's probabilities again, and from them the gradient of its logits.
struct BlockGradient {
  BlockGradient(Arena& arena, const AttentionProblem& problem, const HeadRows& incoming)
      : problem(problem),
        incoming(incoming),
        q(arena.matrix(kSide, problem.depth)),
        grad_y(arena.matrix(kSide, problem.depth)),
        y(arena.matrix(kSide, problem.depth)),
        k(arena.matrix(kSide, problem.depth)),
        k_transposed(arena.matrix(problem.depth, kSide)),
        v_transposed(arena.matrix(problem.depth, kSide)),
        weights(arena.matrix(kSide, kSide)),
        grad_logits(arena.matrix(kSide, kSide)) {}

  void load_keys(int64_t sample, int64_t kv_head, Span keys) const {
    load_transposed(problem.v, sample, kv_head, keys, problem.depth, k, v_transposed);
    load_transposed(problem.k, sample, kv_head, keys, problem.depth, k, k_transposed);
  }

  // The block's keys must have been loaded.
  void compute(const Block& block) const {
    load_rows(problem.q, block.sample, block.head, block.queries, problem.depth, q);
    load_rows(incoming, block.sample, block.head, block.queries, problem.depth, grad_y);
    load_rows(problem.y, block.sample, block.head, block.queries, problem.depth, y);
    make_logits(problem, block, q, k_transposed, weights);
    multiply(Into::kOverwrite, grad_logits, grad_y, v_transposed, block.queries.count, problem.depth, block.keys.count);
    for (int64_t row = 0; row < block.queries.count; ++row) {
      const auto statistic = [&](int which) {
        const char* address = problem.stats.address(block.sample, block.head, block.queries.first + row, which);
        return *reinterpret_cast<const float*>(address);
      };
      Vec products{};
      for_each_step(problem.depth, [&](auto s) { products += s.load(grad_y[row]) * s.load(y[row]); });
      const float maximum = statistic(0), inverse = statistic(1), mean = sum_of_lanes(products);
      float *z = weights[row], *g = grad_logits[row], buffer[kSide];
      const float* mask = multipliers(problem, block, row, buffer);
      for_each_step(block.keys.count, [=](auto s) {
        const Vec p = s.without_padding(Math::exp_of_negative(s.load(z) - maximum)) * inverse;
        const Vec kept = mask ? s.load(mask) : splat(1);
        s.whole().store(z, p * kept);
        s.whole().store(g, p * (s.load(g) * kept - mean));
      });
    }
  }

  const AttentionProblem& problem;
  const HeadRows& incoming;
  Matrix q, grad_y, y, k, k_transposed, v_transposed;
  Matrix weights;  // the probabilities after dropout
  Matrix grad_logits;
};

class KeyHeads {
 public:
  KeyHeads(Arena& arena, const AttentionProblem& problem, const Targets& targets)
      : problem_(problem),
        targets_(targets),
        tile_(arena, problem, targets.grads.y),
        grad_q_(arena.matrix(targets.grads.q ? problem.group * problem.queries : 0, problem.depth)),
        grad_k_(arena.matrix(kSide, problem.depth)),
        grad_v_(arena.matrix(kSide, problem.depth)) {}

  void run(int64_t item) const {
    const AttentionGradients& grads = targets_.grads;
    const int64_t sample = item / problem_.kv_heads, kv_head = item % problem_.kv_heads;
    const int64_t first_head = kv_head * problem_.group, queries = problem_.queries;
    const Span columns{0, problem_.depth};
    if (grads.q) grad_q_.clear(problem_.group * queries);
    for (int64_t key_tile = 0; key_tile * kSide < problem_.keys; ++key_tile) {
      const Span keys = Span::of_tile(key_tile, problem_.keys);
      tile_.load_keys(sample, kv_head, keys);
      grad_k_.clear(keys.count), grad_v_.clear(keys.count);
      for (int64_t member = 0; member < problem_.group; ++member) {
        for (int64_t query_tile = 0; query_tile * kSide < queries; ++query_tile) {
          const Block block{sample, first_head + member, Span::of_tile(query_tile, queries), keys};
          if (!is_hidden(problem_, block)) add(block, member * queries + block.queries.first);
        }
      }
      store_rows(grads.k, sample, kv_head, keys, columns, grad_k_, problem_.scale);
      store_rows(grads.v, sample, kv_head, keys, columns, grad_v_);
    }
    for (int64_t member = 0; grads.q && member < problem_.group; ++member) {
      const Matrix totals = grad_q_.from_row(member * queries);
      store_rows(grads.q, sample, first_head + member, {0, queries}, columns, totals, problem_.scale);
    }
  }

 private:
  void add(const Block& block, int64_t grad_q_row) const {
    const AttentionGradients& grads = targets_.grads;
    const int64_t queries = block.queries.count, keys = block.keys.count, depth = problem_.depth;
    tile_.compute(block);
    if (grads.q) multiply(Into::kAdd, grad_q_.from_row(grad_q_row), tile_.grad_logits, tile_.k, queries, keys, depth);
    if (grads.k) multiply_transposed(Into::kAdd, grad_k_, tile_.grad_logits, tile_.q, keys, queries, depth);
    if (grads.v) multiply_transposed(Into::kAdd, grad_v_, tile_.weights, tile_.grad_y, keys, queries, depth);
    if (targets_.kept_logits) {
      const Matrix kept = kept_rows(problem_, targets_.kept_logits, block);
      for (int64_t row = 0; row < queries; ++row) std::copy_n(tile_.grad_logits[row], kept.pitch, kept[row]);
    }
    if (!targets_.relative_shares) return;
    float* share = targets_.relative_shares + (block.sample * problem_.heads + block.head) * problem_.offsets();
    float* of_first_row = share + block.keys.first - block.queries.first + problem_.queries - 1;
    for (int64_t row = 0; row < queries; ++row) add_to(of_first_row - row, tile_.grad_logits[row], keys);
  }

  const AttentionProblem& problem_;
  const Targets& targets_;
  BlockGradient tile_;
  Matrix grad_q_, grad_k_, grad_v_;
};

class BiasTiles {
 public:
  BiasTiles(Arena& arena, const AttentionProblem& problem, const Targets& targets)
      : problem_(problem),
        grad_(targets.bias),
        kept_logits_(targets.kept_logits),
        tile_(arena, problem, targets.grads.y),
        totals_(arena.matrix(kSide, kSide)) {}

  static int64_t count(const AttentionProblem& problem, const HeadRows& grad) {
    return (grad.batch_bytes ? problem.batch : 1) * (grad.head_bytes ? problem.heads : 1) *
           (grad.row_bytes ? ceil_div(problem.queries, kSide) : 1) * ceil_div(problem.keys, kSide);
  }

  void run(int64_t item) const {
    // The whole of an axis that the bias is shared along, else the item's place on it.
    const auto next = [&item](int64_t extent, bool has_axis) {
      return has_axis ? Span{std::exchange(item, item / extent) % extent, 1} : Span{0, extent};
    };
    const Span keys = Span::of_tile(next(ceil_div(problem_.keys, kSide), true).first, problem_.keys);
    const Span query_tiles = next(ceil_div(problem_.queries, kSide), grad_.row_bytes);
    const Span heads = next(problem_.heads, grad_.head_bytes), samples = next(problem_.batch, grad_.batch_bytes);
    const Span rows = grad_.row_bytes ? Span::of_tile(query_tiles.first, problem_.queries) : Span{0, 1};

    totals_.clear(rows.count);
    for (int64_t sample = samples.first; sample < samples.first + samples.count; ++sample) {
      for (int64_t head = heads.first; head < heads.first + heads.count; ++head) {
        if (!kept_logits_) tile_.load_keys(sample, head / problem_.group, keys);
        for (int64_t tile = query_tiles.first; tile < query_tiles.first + query_tiles.count; ++tile) {
          add({sample, head, Span::of_tile(tile, problem_.queries), keys});
        }
      }
    }
    store_rows(grad_, samples.first, heads.first, rows, keys, totals_);
  }

 private:
  void add(const Block& block) const {
    if (is_hidden(problem_, block)) return;
    if (!kept_logits_) tile_.compute(block);
    const Matrix grad_logits = kept_logits_ ? kept_rows(problem_, kept_logits_, block) : tile_.grad_logits;
    for (int64_t row = 0; row < block.queries.count; ++row) {
      add_to(totals_[grad_.row_bytes ? row : 0], grad_logits[row], round_up(block.keys.count, kLanes));
    }
  }

  const AttentionProblem& problem_;
  const HeadRows& grad_;
  float* kept_logits_;
  BlockGradient tile_;
  Matrix totals_;
};

void sum_over_samples(const AttentionProblem& problem, float* shares, const Tensor& grad_relative_bias) {
  const int64_t count = grad_relative_bias.elements();
  for (int64_t sample = 1; sample < problem.batch; ++sample) add_to(shares, shares + sample * count, count);
  write(StridedRows(grad_relative_bias.data(), grad_relative_bias.dtype()), Tile{0, 0, count}, shares);
}

}  // namespace

void attention_backward(const AttentionBackwardArgs& args, Launch& launch) {
  const AttentionProblem problem(args, launch.context());
  const int64_t shares =
      args.grad_relative_bias ? std::max<int64_t>(problem.batch, 1) * problem.heads * problem.offsets() : 0;
  const HeadRows grad_bias = rows_of_scores(args.grad_bias);
  const auto has_elements = [](const auto&... grads) { return ((grads && grads.elements() > 0) || ...); };
  const bool sweeps_heads = has_elements(args.grad_q, args.grad_k, args.grad_v, args.grad_qkv) || shares > 0;
  // A bias that is the same for all of a row's keys changes nothing.
  const bool sweeps_bias = grad_bias.column_bytes != 0 && problem.query_rows() > 0;
  const bool keeps_logits = sweeps_heads && sweeps_bias && problem.keys <= kSide;
  const Targets targets{
      AttentionGradients(args, problem.layout), grad_bias, shares > 0 ? launch.take<float>(shares) : nullptr,
      keeps_logits ? launch.take<float>(problem.query_rows(), round_up(problem.keys, kLanes)) : nullptr};
  const Workers<KeyHeads> heads(launch, problem, sweeps_heads ? problem.batch * problem.kv_heads : 0, targets);
  const Workers<BiasTiles> bias(launch, problem, sweeps_bias ? BiasTiles::count(problem, targets.bias) : 0, targets);
  if (launch.sizing()) return;

  std::fill_n(targets.relative_shares, shares, 0.f);
  heads.run(problem, targets);
  if (shares > 0) sum_over_samples(problem, targets.relative_shares, args.grad_relative_bias);
  bias.run(problem, targets);
  if (args.grad_bias && !sweeps_bias) {
    std::fill_n(args.grad_bias.data(), args.grad_bias.elements() * float_bytes(args.grad_bias.dtype()), 0);
  }
}

}  // namespace lightop::attention::LIGHTOP_ISA
