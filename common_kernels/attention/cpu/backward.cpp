// Attention's gradients on the CPU. attention/problem.h has the formulas.
//
// Every sum has one owner, so its order does not depend on the threads. One sweep gives each of a sample's k and v
// heads, with the queries that read it, to a task. It makes the gradients of q, k and v, and that sample's share of
// relative_bias's. A bias may be shared in any way, so its gradient has a sweep of its own, by tiles of the bias.
// That makes the logits' gradients again, unless the keys fit one tile and so the first sweep can afford to keep them.
// The sinks' gradient needs no scores, only what forward saved.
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
  return all.from_row((block.sample.index * problem.heads + block.head) * problem.queries + block.queries.first);
}

// What forward saved of a query, and the mean of its probabilities' gradients.
struct Recalled {
  Recalled(const AttentionProblem& problem, int64_t sample, int64_t head, int64_t row, const float* grad_y,
           const float* y)
      : maximum(*reinterpret_cast<const float*>(problem.stats.address(sample, head, row, 0))),
        inverse(*reinterpret_cast<const float*>(problem.stats.address(sample, head, row, 1))) {
    Vec products{};
    for_each_step(problem.value_depth, [&](auto s) { products += s.load(grad_y) * s.load(y); });
    mean = sum_of_lanes(products);
  }

  float maximum, inverse, mean;
};

// Makes a block's probabilities again, and from them the gradients of its logits and its scores.
struct BlockGradient {
  BlockGradient(Arena& arena, const AttentionProblem& problem, const HeadRows& incoming)
      : problem(problem),
        incoming(incoming),
        q(arena.matrix(kSide, problem.depth)),
        grad_y(arena.matrix(kSide, problem.value_depth)),
        y(arena.matrix(kSide, problem.value_depth)),
        k(arena.matrix(kSide, std::max(problem.depth, problem.value_depth))),
        k_transposed(arena.matrix(problem.depth, kSide)),
        v_transposed(arena.matrix(problem.value_depth, kSide)),
        weights(arena.matrix(kSide, kSide)),
        grad_logits(arena.matrix(kSide, kSide)),
        grad_scores(problem.softcap ? arena.matrix(kSide, kSide) : grad_logits) {}

  void load_keys(const Sample& sample, int64_t kv_head, Range keys) const {
    load_transposed(problem.v, sample.index, kv_head, sample.key_rows(keys), problem.value_depth, k, v_transposed);
    load_transposed(problem.k, sample.index, kv_head, sample.key_rows(keys), problem.depth, k, k_transposed);
  }

  // The block's keys must have been loaded.
  void compute(const Block& block) const {
    const int64_t sample = block.sample.index;
    const Range rows = block.sample.query_rows(block.queries);
    load_rows(problem.q, sample, block.head, rows, problem.depth, q);
    load_rows(incoming, sample, block.head, rows, problem.value_depth, grad_y);
    load_rows(problem.y, sample, block.head, rows, problem.value_depth, y);
    make_logits(problem, block, q, k_transposed, weights, grad_scores);
    multiply(Into::kOverwrite, grad_logits, grad_y, v_transposed, rows.count, problem.value_depth, block.keys.count);
    for (int64_t row = 0; row < rows.count; ++row) {
      const Recalled query(problem, sample, block.head, rows.first + row, grad_y[row], y[row]);
      float *z = weights[row], *g = grad_logits[row], *slopes = grad_scores[row], buffer[kSide];
      const float* mask = multipliers(problem, block, row, buffer);
      for_each_step(block.keys.count, [=](auto s) {
        const Vec p = s.without_padding(Math::exp_of_negative(s.load(z) - query.maximum)) * query.inverse;
        const Vec kept = mask ? s.load(mask) : splat(1);
        s.whole().store(z, p * kept);
        s.whole().store(g, p * (s.load(g) * kept - query.mean));
      });
      if (!problem.softcap) continue;
      for_each_step(block.keys.count, [=](auto s) { s.whole().store(slopes, s.load(slopes) * s.load(g)); });
    }
  }

  const AttentionProblem& problem;
  const HeadRows& incoming;
  Matrix q, grad_y, y, k, k_transposed, v_transposed;
  Matrix weights;                   // the probabilities after dropout
  Matrix grad_logits, grad_scores;  // one matrix, without a soft cap
};

class KeyHeads {
 public:
  KeyHeads(Arena& arena, const AttentionProblem& problem, const Targets& targets)
      : problem_(problem),
        targets_(targets),
        tile_(arena, problem, targets.grads.y),
        grad_q_(arena.matrix(targets.grads.q ? problem.group * problem.queries : 0, problem.depth)),
        grad_k_(arena.matrix(kSide, problem.depth)),
        grad_v_(arena.matrix(kSide, problem.value_depth)) {}

  void run(int64_t item) const {
    const AttentionGradients& grads = targets_.grads;
    const Sample sample(problem_, item / problem_.kv_heads);
    const int64_t kv_head = item % problem_.kv_heads, first_head = kv_head * problem_.group;
    const int64_t queries = sample.span.queries, key_rows = problem_.rows_of_key_gradients(sample.span);
    const Range columns{0, problem_.depth};
    if (grads.q) grad_q_.clear(problem_.group * queries);
    for (int64_t key_tile = 0; key_tile * kSide < key_rows; ++key_tile) {
      const Range stored = sample.key_rows(Range::of_tile(key_tile, key_rows));
      grad_k_.clear(stored.count), grad_v_.clear(stored.count);
      if (const Range keys = Range::of_tile(key_tile, sample.span.keys); keys.count > 0) sweep(sample, kv_head, keys);
      store_rows(grads.k, sample.index, kv_head, stored, columns, grad_k_, problem_.scale);
      store_rows(grads.v, sample.index, kv_head, stored, {0, problem_.value_depth}, grad_v_);
    }
    for (int64_t member = 0; grads.q && member < problem_.group; ++member) {
      store_rows(grads.q, sample.index, first_head + member, sample.query_rows({0, queries}), columns,
                 grad_q_.from_row(member * queries), problem_.scale);
    }
  }

 private:
  void sweep(const Sample& sample, int64_t kv_head, Range keys) const {
    const Range tiles = sample.query_tiles_of(keys);
    if (tiles.count > 0) tile_.load_keys(sample, kv_head, keys);
    for (int64_t member = 0; member < problem_.group; ++member) {
      for (int64_t tile = tiles.first; tile < tiles.end(); ++tile) {
        const Block block{sample, kv_head * problem_.group + member, Range::of_tile(tile, sample.span.queries), keys};
        if (!is_hidden(problem_, block)) add(block, member * sample.span.queries + block.queries.first);
      }
    }
  }

  void add(const Block& block, int64_t grad_q_row) const {
    const AttentionGradients& grads = targets_.grads;
    const int64_t queries = block.queries.count, keys = block.keys.count, depth = problem_.depth;
    tile_.compute(block);
    if (grads.q) multiply(Into::kAdd, grad_q_.from_row(grad_q_row), tile_.grad_scores, tile_.k, queries, keys, depth);
    if (grads.k) multiply_transposed(Into::kAdd, grad_k_, tile_.grad_scores, tile_.q, keys, queries, depth);
    if (grads.v)
      multiply_transposed(Into::kAdd, grad_v_, tile_.weights, tile_.grad_y, keys, queries, problem_.value_depth);
    if (targets_.kept_logits) {
      const Matrix kept = kept_rows(problem_, targets_.kept_logits, block);
      for (int64_t row = 0; row < queries; ++row) std::copy_n(tile_.grad_logits[row], kept.pitch, kept[row]);
    }
    if (!targets_.relative_shares) return;
    float* share = targets_.relative_shares + (block.sample.index * problem_.heads + block.head) * problem_.offsets();
    float* of_first_row = share + block.keys.first - block.queries.first + problem_.queries - 1;
    for (int64_t row = 0; row < queries; ++row) add_to(of_first_row - row, tile_.grad_logits[row], keys);
  }

  const AttentionProblem& problem_;
  const Targets& targets_;
  BlockGradient tile_;
  Matrix grad_q_, grad_k_, grad_v_;
};

// Takes one axis's place off an item's index. It is the whole axis if the gradient is summed along that.
Range take_axis(int64_t& item, int64_t extent, bool has_axis) {
  return has_axis ? Range{std::exchange(item, item / extent) % extent, 1} : Range{0, extent};
}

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
    const int64_t key_tile = take_axis(item, ceil_div(problem_.keys, kSide), true).first;
    const Range query_tiles = take_axis(item, ceil_div(problem_.queries, kSide), grad_.row_bytes);
    const Range heads = take_axis(item, problem_.heads, grad_.head_bytes);
    const Range samples = take_axis(item, problem_.batch, grad_.batch_bytes);
    const Range rows = grad_.row_bytes ? Range::of_tile(query_tiles.first, problem_.queries) : Range{0, 1};

    totals_.clear(rows.count);
    for (int64_t index = samples.first; index < samples.end(); ++index) {
      const Sample sample(problem_, index);
      const Range keys = Range::of_tile(key_tile, sample.span.keys);
      for (int64_t head = heads.first; keys.count > 0 && head < heads.end(); ++head) {
        if (!kept_logits_) tile_.load_keys(sample, head / problem_.group, keys);
        for (int64_t tile = query_tiles.first; tile < query_tiles.end(); ++tile) {
          add({sample, head, Range::of_tile(tile, problem_.queries), keys});
        }
      }
    }
    store_rows(grad_, samples.first, heads.first, rows, Range::of_tile(key_tile, problem_.keys), totals_);
  }

 private:
  void add(const Block& block) const {
    if (is_hidden(problem_, block)) return;
    if (!kept_logits_) tile_.compute(block);
    const Matrix grad_logits = kept_logits_ ? kept_rows(problem_, kept_logits_, block) : tile_.grad_logits;
    for (int64_t row = 0; row < block.queries.count; ++row) {
      add_to(totals_[grad_.row_bytes ? row : 0], grad_logits[row], block.keys.count);
    }
  }

  const AttentionProblem& problem_;
  const HeadRows& grad_;
  float* kept_logits_;
  BlockGradient tile_;
  Matrix totals_;
};

// The sinks' gradient with a sign of -1, and with 1 that of a bias which is the same for all keys.
struct SinkTarget {
  SinkTarget(const Tensor& tensor, const HeadRows& rows, float sign)
      : rows(rows), sign(sign), elements(tensor ? tensor.elements() : 0) {}

  HeadRows rows;
  float sign;
  int64_t elements;
};

class SinkSums {
 public:
  SinkSums(Arena& arena, const AttentionProblem& problem, const HeadRows& incoming, const SinkTarget& target)
      : problem_(problem),
        incoming_(incoming),
        target_(target),
        grad_y_(arena.matrix(1, problem.value_depth)),
        y_(arena.matrix(1, problem.value_depth)),
        total_(arena.matrix(1, 1)) {}

  void run(int64_t item) const {
    const HeadRows& grad = target_.rows;
    const Range queries = take_axis(item, problem_.queries, grad.row_bytes);
    const Range heads = take_axis(item, problem_.heads, grad.head_bytes);
    const Range samples = take_axis(item, problem_.batch, grad.batch_bytes);
    double total = 0;
    for (int64_t index = samples.first; queries.count > 0 && heads.count > 0 && index < samples.end(); ++index) {
      const Sample sample(problem_, index);
      const Range rows = sample.query_rows({queries.first, std::min(queries.count, sample.span.queries)});
      for (int64_t head = heads.first; head < heads.end(); ++head) {
        const float sink = sink_of(problem_, head);
        for (int64_t row = rows.first; row < rows.end(); ++row) {
          load_rows(incoming_, index, head, {row, 1}, problem_.value_depth, grad_y_);
          load_rows(problem_.y, index, head, {row, 1}, problem_.value_depth, y_);
          const Recalled query(problem_, index, head, row, grad_y_[0], y_[0]);
          total += std::exp(sink - query.maximum) * query.inverse * query.mean;
        }
      }
    }
    *total_[0] = total;
    store_rows(grad, samples.first, heads.first, {queries.first, 1}, {0, 1}, total_, target_.sign);
  }

 private:
  const AttentionProblem& problem_;
  const HeadRows& incoming_;
  const SinkTarget& target_;
  Matrix grad_y_, y_, total_;
};

void sum_over_samples(const AttentionProblem& problem, float* shares, const Tensor& grad_relative_bias) {
  const int64_t count = grad_relative_bias.elements();
  for (int64_t sample = 1; sample < problem.batch; ++sample) add_to(shares, shares + sample * count, count);
  write(StridedRows(grad_relative_bias.data(), grad_relative_bias.dtype()), Tile{0, 0, count}, shares);
}

}  // namespace

void attention_backward(const AttentionBackwardArgs& args, Launch& launch) {
  AttentionProblem problem(args, launch.context());
  const AttentionGradients grads(args, problem.layout);
  if (problem.is_varlen()) problem.spans = launch.take<Span>(problem.batch);
  const int64_t shares =
      args.grad_relative_bias ? std::max<int64_t>(problem.batch, 1) * problem.heads * problem.offsets() : 0;
  const HeadRows grad_bias = rows_of_scores(args.grad_bias);
  const auto has_elements = [](const auto&... grads) { return ((grads && grads.elements() > 0) || ...); };
  const bool sweeps_heads = has_elements(args.grad_q, args.grad_k, args.grad_v, args.grad_qkv) || shares > 0;
  const bool sweeps_bias = grad_bias.column_bytes != 0 && problem.query_rows() > 0;
  const bool keeps_logits = sweeps_heads && sweeps_bias && problem.keys <= kSide;
  const Targets targets{
      grads, grad_bias, shares > 0 ? launch.take<float>(shares) : nullptr,
      keeps_logits ? launch.take<float>(problem.query_rows(), round_up(problem.keys, kLanes)) : nullptr};
  const Workers<KeyHeads> heads(launch, problem, sweeps_heads ? problem.batch * problem.kv_heads : 0, targets);
  const Workers<BiasTiles> bias(launch, problem, sweeps_bias ? BiasTiles::count(problem, targets.bias) : 0, targets);
  const SinkTarget of_sinks(args.grad_sinks, grads.sinks, -1);
  const SinkTarget of_bias(problem.sinks && !grad_bias.column_bytes ? args.grad_bias : Tensor(), grad_bias, 1);
  const Workers<SinkSums> sinks(launch, problem, of_sinks.elements, grads.y, of_sinks);
  const Workers<SinkSums> level_bias(launch, problem, of_bias.elements, grads.y, of_bias);
  if (launch.sizing()) return;

  prepare_samples(problem, TokenResults(problem, grads));
  std::fill_n(targets.relative_shares, shares, 0.f);
  heads.run(problem, targets);
  if (shares > 0) sum_over_samples(problem, targets.relative_shares, args.grad_relative_bias);
  bias.run(problem, targets);
  if (args.grad_bias && !sweeps_bias) {
    std::fill_n(args.grad_bias.data(), args.grad_bias.elements() * float_bytes(args.grad_bias.dtype()), 0);
  }
  sinks.run(problem, grads.y, of_sinks);
  level_bias.run(problem, grads.y, of_bias);
}

}  // namespace lightop::attention::LIGHTOP_ISA
