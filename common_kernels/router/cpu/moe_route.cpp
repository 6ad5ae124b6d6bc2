// A router on the CPU. A row's keys lie in the workspace, and each choice is one vector pass for their maximum.
#include "generated/moe_route_args.h"
#include "generated/moe_route_backward_args.h"
#include "router/problem.h"
#include "simd/largest.h"
#include "simd/math.h"
#include "simd/row_bands.h"

namespace lightop::router::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

// Each band of rows has several arrays, of a float for each expert.
class Scratch {
 public:
  Scratch(const Weighting& all, int arrays, Launch& launch)
      : bands_(all.rows, all.experts, false),
        arrays_(arrays),
        pitch_(round_up(all.experts, 16)),
        floats_(launch.take<float>(bands_.count(), arrays, pitch_)) {}

  // Calls body(row, array), where array(index) is one of them.
  template <class Body>
  void for_each_row(const Launch& launch, Body body) const {
    launch.parallel_for(bands_.count(), [&](int64_t band) {
      auto array = [&](int index) { return floats_ + (band * arrays_ + index) * pitch_; };
      for (int64_t row = bands_.begin(band); row < bands_.end(band); ++row) body(row, array);
    });
  }

 private:
  RowBands bands_;
  int arrays_;
  int64_t pitch_;
  float* floats_;
};

// Writes the scores, a softmax's before its division, and their derivatives unless `slopes` is null. Returns their sum.
float write_scores(const Weighting& all, const float* logits, int64_t count, float* scores, float* slopes = nullptr) {
  auto write_each = [&](auto score_of) {
    return sum_over_steps(count,
                          [=](auto s, Vec& sum, Vec&) {
                            const Activated<Vec> score = score_of(s.load(logits));
                            s.whole().store(scores, score.value);
                            if (slopes) s.whole().store(slopes, score.slope);
                            sum += s.without_padding(score.value);
                          })
        .first;
  };
  if (!all.is_softmax) return write_each([](Vec x) { return activated<Act::kSigmoid>(x); });
  return write_each([top = largest(logits, count, -FLT_MAX)](Vec x) {
    const Vec exponential = Math::exp_of_negative(x - top);
    return Activated<Vec>{exponential, exponential};
  });
}

// As `rankable` makes them, in whole vectors. Without a bias they are the values themselves.
void write_keys(const float* values, float factor, const float* bias, int64_t count, float* keys) {
  for_each_step(count, [=](auto s) {
    const Vec key = bias ? s.load(values) * factor + s.load(bias) : s.load(values);
    s.whole().store(keys, s.without_padding(key == key ? larger(key, splat(-FLT_MAX)) : splat(INFINITY), kTaken));
  });
}

// The place of the first of the largest keys, which is then taken. They fill whole vectors.
int64_t take_best(float* keys, int64_t count) {
  const int64_t padded = round_up(count, kLanes);
  const float best = largest(keys, padded, kTaken);
  Vec lane_number;
  for (int lane = 0; lane < kLanes; ++lane) lane_number[lane] = lane;
  // Lanes are searched without branches, in runs short enough for floats to count.
  constexpr int64_t kRun = 1 << 20;
  for (int64_t first = 0;; first += kRun) {
    Vec earliest = splat(-kRun), place = -lane_number;
    for (WholeStep s{first}; s.at < std::min(first + kRun, padded); s.at += kLanes, place -= kLanes) {
      earliest = larger(earliest, s.load(keys) == best ? place : splat(-kRun));
    }
    const int64_t found = -largest_of_lanes(earliest);
    if (found == kRun) continue;
    const WholeStep holder{first + found / kLanes * kLanes};  // a load would have to wait for a narrower store
    holder.store(keys, lane_number == static_cast<float>(found % kLanes) ? splat(kTaken) : holder.load(keys));
    return first + found;
  }
}

void close_other_groups(const Grouping& groups, float* keys, float* group_keys) {
  std::fill_n(group_keys, round_up(groups.count, kLanes), kTaken);
  for (int64_t group = 0; group < groups.count; ++group) group_keys[group] = groups.key_of(keys, group);
  for (int64_t turn = 0; turn < groups.chosen; ++turn) take_best(group_keys, groups.count);
  for (int64_t group = 0; group < groups.count; ++group) {
    if (group_keys[group] != kTaken) std::fill_n(keys + group * groups.size, groups.size, kTaken);
  }
}

}  // namespace

void moe_route(const MoeRouteArgs& args, Launch& launch) {
  const Weighting all(args);
  const Grouping groups(args);
  const FloatParameter bias(args.bias, all.experts, 0, launch);
  const Scratch scratch(all, 4, launch);
  if (launch.sizing()) return;
  const StridedRows weights(args.topk_weights);
  const bool ranks_scores = args.bias || groups.count > 0;
  scratch.for_each_row(launch, [&](int64_t row, auto array) {
    const float* logits = read(all.logits, {row, 0, all.experts}, array(0));
    float *scores = array(1), *keys = array(2), *chosen = array(3);
    int64_t* ids = args.topk_ids.data<int64_t>() + row * all.top_k;

    float sum = ranks_scores || all.divides_by_all() ? write_scores(all, logits, all.experts, scores) : 0;
    write_keys(ranks_scores ? scores : logits, all.is_softmax ? 1 / sum : 1, ranks_scores ? bias.at({}) : nullptr,
               all.experts, keys);
    if (groups.count > 0) close_other_groups(groups, keys, chosen);
    for (int64_t slot = 0; slot < all.top_k; ++slot) {
      ids[slot] = take_best(keys, all.experts);
      chosen[slot] = (all.divides_by_all() ? scores : logits)[ids[slot]];
    }

    if (!all.divides_by_all()) sum = write_scores(all, chosen, all.top_k, chosen);
    for_each_step(all.top_k, [=, factor = all.scale / all.divisor(sum)](auto s) {
      s.whole().store(chosen, s.load(chosen) * factor);
    });
    write(weights, {row, 0, all.top_k}, chosen);
  });
}

void moe_route_backward(const MoeRouteBackwardArgs& args, Launch& launch) {
  const Weighting all(args);
  const Scratch scratch(all, 5, launch);
  if (launch.sizing()) return;
  const StridedRows ids(args.topk_ids), incoming(args.grad_topk_weights), output(args.grad_logits);
  scratch.for_each_row(launch, [&](int64_t row, auto array) {
    const Tile whole{row, 0, all.experts};
    const float *logits = read(all.logits, whole, array(0)), *grads = read(incoming, {row, 0, all.top_k}, array(1));
    float *scores = array(2), *slopes = array(3), *gradient = destination(output, whole, array(4));
    // An id that is no expert stands for the first, so that no other memory is touched.
    auto id = [&](int64_t slot) { return all.is_expert(id_at(ids, row, slot)) ? id_at(ids, row, slot) : 0; };
    auto place = [&](int64_t slot) { return all.divides_by_all() ? id(slot) : slot; };

    if (!all.divides_by_all()) {
      for (int64_t slot = 0; slot < all.top_k; ++slot) scores[slot] = logits[id(slot)];
    }
    const float divisor = all.divisor(all.divides_by_all() ? write_scores(all, logits, all.experts, scores, slopes)
                                                           : write_scores(all, scores, all.top_k, scores, slopes));
    double weighted = 0;
    for (int64_t slot = 0; all.divides() && slot < all.top_k; ++slot) weighted += grads[slot] * scores[place(slot)];
    const float mean = weighted / divisor, factor = all.scale / divisor;

    if (all.divides_by_all()) {
      for_each_step(all.experts, [=](auto s) { s.store(gradient, s.load(slopes) * factor * -mean); });
    } else {
      std::fill_n(gradient, all.experts, 0.f);
    }
    for (int64_t slot = 0; slot < all.top_k; ++slot) {
      gradient[id(slot)] = slopes[place(slot)] * factor * (grads[slot] - mean);
    }
    write(output, whole, gradient);
  });
}

}  // namespace lightop::router::LIGHTOP_ISA
