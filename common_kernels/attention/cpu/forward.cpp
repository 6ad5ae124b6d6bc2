// Attention on the CPU. attention/problem.h has the formula.
//
// A tile of one head's queries meets the keys a tile at a time. Each query keeps its largest logit so far, and its sums
// are rescaled when that grows, so the scores never leave the first-level cache. The saved statistics are that logit
// and the reciprocal of the sum of the exponentials about it.
#include "attention/cpu/tiles.h"
#include "simd/largest.h"

namespace lightop::attention::LIGHTOP_ISA {
namespace {

class QueryTiles {
 public:
  QueryTiles(Arena& arena, const AttentionProblem& problem)
      : problem_(problem),
        q_(arena.matrix(kSide, problem.depth)),
        k_transposed_(arena.matrix(problem.depth, kSide)),
        v_(arena.matrix(kSide, std::max(problem.depth, problem.value_depth))),
        scores_(arena.matrix(kSide, kSide)),
        y_(arena.matrix(kSide, problem.value_depth)) {}

  void run(int64_t item) const {
    const int64_t tiles = ceil_div(problem_.queries, kSide), depth = problem_.depth, value_depth = problem_.value_depth;
    const int64_t head = item / tiles % problem_.heads, kv_head = head / problem_.group;
    const Sample sample(problem_, item / tiles / problem_.heads);
    const Range queries = Range::of_tile(item % tiles, sample.span.queries);
    if (queries.count <= 0) return;
    const Range rows = sample.query_rows(queries), key_tiles = sample.key_tiles_of(queries);
    Running running[kSide];
    load_rows(problem_.q, sample.index, head, rows, depth, q_);
    y_.clear(queries.count);

    for (int64_t tile = key_tiles.first; tile < key_tiles.end(); ++tile) {
      const Block block{sample, head, queries, Range::of_tile(tile, sample.span.keys)};
      if (is_hidden(problem_, block)) continue;
      load_transposed(problem_.k, sample.index, kv_head, sample.key_rows(block.keys), depth, v_, k_transposed_);
      load_rows(problem_.v, sample.index, kv_head, sample.key_rows(block.keys), value_depth, v_);
      make_logits(problem_, block, q_, k_transposed_, scores_);
      for (int64_t row = 0; row < queries.count; ++row) exponentiate(block, row, running[row]);
      multiply(Into::kAdd, y_, scores_, v_, queries.count, block.keys.count, value_depth);
    }

    for (int64_t row = 0; row < queries.count; ++row) {
      const int64_t token = rows.first + row;
      const float shrink = problem_.sinks ? running[row].absorb(sink_of(problem_, head)) : 1;
      const float inverse = running[row].sum == 0 ? 0 : 1 / running[row].sum;
      store_rows(problem_.y, sample.index, head, {token, 1}, {0, value_depth}, y_.from_row(row), shrink * inverse);
      if (!problem_.stats) continue;
      *reinterpret_cast<float*>(problem_.stats.address(sample.index, head, token, 0)) = running[row].maximum;
      *reinterpret_cast<float*>(problem_.stats.address(sample.index, head, token, 1)) = inverse;
    }
  }

 private:
  struct Running {
    // Returns the factor by which a sink shrinks the sums made so far.
    float absorb(float sink) {
      const float higher = std::max(maximum, sink), shrink = std::exp(maximum - higher);
      sum = sum * shrink + std::exp(sink - higher), maximum = higher;
      return shrink;
    }

    float maximum = -FLT_MAX;  // from minus infinity, a stretch of hidden keys would give inf - inf
    double sum = 0;
  };

  // Turns a row of logits into the weights of v's rows.
  void exponentiate(const Block& block, int64_t row, Running& running) const {
    float *z = scores_[row], *y = y_[row], buffer[kSide];
    const float maximum = largest(z, block.keys.count, running.maximum);
    if (maximum > running.maximum && running.sum != 0) {
      const float shrink = std::exp(running.maximum - maximum);
      running.sum *= shrink;
      for_each_step(problem_.value_depth, [=](auto s) { s.whole().store(y, s.load(y) * shrink); });
    }
    const float* mask = multipliers(problem_, block, row, buffer);
    Vec sum{};
    for_each_step(block.keys.count, [&](auto s) {
      const Vec exponential = s.without_padding(Math::exp_of_negative(s.load(z) - maximum));
      sum += exponential;
      s.whole().store(z, mask ? exponential * s.load(mask) : exponential);
    });
    running = {maximum, running.sum + sum_of_lanes(sum)};
  }

  const AttentionProblem& problem_;
  Matrix q_, k_transposed_, v_, scores_, y_;
};

}  // namespace

void attention(const AttentionArgs& args, Launch& launch) {
  AttentionProblem problem(args, launch.context());
  if (problem.is_varlen()) problem.spans = launch.take<Span>(problem.batch);
  const Workers<QueryTiles> workers(launch, problem, problem.batch * problem.heads * ceil_div(problem.queries, kSide));
  if (launch.sizing()) return;
  prepare_samples(problem, TokenResults(problem));
  workers.run(problem);
}

}  // namespace lightop::attention::LIGHTOP_ISA
