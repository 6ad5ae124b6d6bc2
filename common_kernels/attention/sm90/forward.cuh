// Attention's forward pass on Hopper.
//
// A warpgroup starts a step's scores together with the last step's weighted sum, and takes the softmax while that sum
// is in flight. The loop runs on from one task into the next, so the tensor cores never drain. The warpgroups start
// their products in turn, so that one's exponentials hide behind another's products.
#pragma once

#include "attention/sm90/feed.cuh"
#include "attention/sm90/scores.cuh"

namespace lightop::attention::hopper {

// Of a lane's two rows, over the steps so far. A row's peak moves only for a logit that is well above it, so that most
// steps need neither a row's exact maximum nor to scale its sums.
struct RunningSoftmax {
  // Turns scores, which times `scale` are logits, into exponentials about the new peaks.
  template <int kWidth>
  LIGHTOP_DEVICE void absorb(Fragment<kWidth>& scores, float scale, bool skips_check) {
    may_have_moved = skips_check || in_any_lane(may_pass_peak(scores, scale, 0) | may_pass_peak(scores, scale, 1));
    if (may_have_moved) unrolled<2>([&](int half) { move_peak(scores, scale, half); });
    float base[2];
    unrolled<2>([&](int half) { base[half] = fabsf(peak[half]) < kSmallPeak ? 0 : peak[half]; });
    if (in_any_lane(base[0] != 0 || base[1] != 0)) {
      scores.for_each([&](int half, int, float& score) { score = __fmul_rn(score, scale) - base[half]; });
      scale = 1;
    }
    const float slope = scale * kLog2E, offset[2] = {(base[0] - peak[0]) * kLog2E, (base[1] - peak[1]) * kLog2E};
    scores.for_each([&](int half, int, float& score) {
      score = ptx::exp2(fmaf(score, slope, offset[half]));
      total[half] += score;
    });
  }

  float peak[2] = {gpu::kNoPeakYet, gpu::kNoPeakYet};
  float total[2] = {};  // of the lane's own columns
  bool may_have_moved;  // a peak of the warp, in the last step
  float shrink[2];      // what that does to the earlier sums

 private:
  static constexpr float kSlack = 5.5f;  // so exponentials stay under 2^8, which float16 holds

  // Positive floats are ordered as their bits are, and only integers have a maximum of three in one instruction.
  template <int kWidth>
  LIGHTOP_DEVICE bool may_pass_peak(Fragment<kWidth>& scores, float scale, int half) const {
    int top[2] = {};
    unrolled<kWidth / kQuad / 2>([&](int j) {
      top[j % 2] =
          __vimax3_s32(top[j % 2], __float_as_int(scores(half, 2 * j)), __float_as_int(scores(half, 2 * j + 1)));
    });
    return !(__fmul_rn(__int_as_float(max(top[0], top[1])), scale) <= peak[half] + kSlack);
  }

  // Each row decides for itself, so that no row's rounding depends on another.
  template <int kWidth>
  LIGHTOP_DEVICE void move_peak(Fragment<kWidth>& scores, float scale, int half) {
    float tops[2] = {scores(half, 0), scores(half, 1)};
    unrolled<kWidth / kQuad - 2>([&](int j) { tops[j % 2] = fmaxf(tops[j % 2], scores(half, j + 2)); });
    const float top = __fmul_rn(max_over_lanes(kQuad, fmaxf(tops[0], tops[1])), scale);
    const float higher = top > peak[half] + kSlack ? top : peak[half];
    shrink[half] = gpu::exp_below(peak[half], higher);
    peak[half] = higher, total[half] *= shrink[half];
  }
};

template <class T>
class Forward {
 public:
  LIGHTOP_DEVICE Forward(const Job& job, int team, int warp) : job_(job), warp_(warp), rings_(team) {}

  // The first turn's sum, and the products of a step without tiles, are of whatever shared memory holds, and are
  // dropped.
  LIGHTOP_DEVICE void run() {
    const sm90::PingPong<1, T::kWarpgroups> turns(warp_);
    sm90::FullStage queries{rings_.memory, 0}, keys;
    Fragment<T::kValueDepth> sums{};
    Operand<T::kColumns> weights{};
    RunningSoftmax softmax;
    int task_slot = -1;  // of the last step
    bool was_empty = false, has_rows = false;
    turns.begin();
#pragma unroll 1
    while (true) {
      const Step step = rings_.wait_for_step(keys);
      if (step.has(Step::kBegins)) queries = rings_.resident.wait();
      Fragment<T::kColumns> scores;
      turns.await_turn();
      start_scores<T, T::kDepth>(scores, queries.memory, keys.memory, warp_, job_.plan.depth);
      const sm90::FullStage values = rings_.second.wait();
      start_sums<T>(sums, weights, values.memory);
      turns.pass_turn();

      // What does not need the scores is done while they are in flight.
      const Task& task = rings_.task(step.task_slot);
      float final_factors[2];
      if (step.has(Step::kBegins | Step::kStops) && task_slot >= 0) {
        unrolled<2>([&](int half) { final_factors[half] = finish_row(softmax, half, rings_.task(task_slot)); });
        softmax = {};
      }
      __syncwarp();  // or ptxas takes the whole loop for divergent
      if (step.has(Step::kBegins)) has_rows = in_any_lane(RowPlace<T>(job_, task, lane_row(warp_, 0)).exists);
      StepParts<T> parts;
      bool sees_any = has_rows && !step.has(Step::kHasNoTiles);
      if (sees_any) parts.prepare(job_, task, step, warp_);
      if (sees_any && step.has(Step::kHidesSome)) sees_any = parts.visible.any_in_warp();
      sm90::await_batches<1>();
      scores.pin();
      if (sees_any) {
        exponentiate(scores, softmax, parts, step, keys, queries);
      } else if (!step.has(Step::kStops)) {
        release(step, keys, queries);
        scores.clear(), softmax.may_have_moved = false;
      }
      scores.pin();

      sm90::await_batches<0>();
      sums.pin(), weights.pin();
      rings_.second.release(values);
      weights = scores.rounded(T::kDtype);
      if (step.has(Step::kBegins | Step::kStops)) {
        if (was_empty) sums.clear();
        if (task_slot >= 0) store(sums, final_factors, rings_.task(task_slot));
        if (step.has(Step::kStops)) break;
        sums.clear();
        task_slot = step.task_slot, was_empty = step.has(Step::kIsEmpty);
        __syncwarp();
      } else if (softmax.may_have_moved) {
        sums.for_each([&](int half, int, float& sum) { sum *= softmax.shrink[half]; });
      }
    }
    turns.end();
  }

 private:
  LIGHTOP_DEVICE void release(const Step& step, const sm90::FullStage& keys, const sm90::FullStage& queries) const {
    rings_.first.release(keys);
    if (step.has(Step::kEnds)) rings_.resident.release(queries);
  }

  LIGHTOP_DEVICE void exponentiate(Fragment<T::kColumns>& scores, RunningSoftmax& softmax, StepParts<T>& parts,
                                   const Step& step, const sm90::FullStage& keys, const sm90::FullStage& queries) {
    const AttentionPlan& plan = job_.plan;
    float scale = plan.scale;
    if constexpr (T::kChangesScores) scale = parts.changes.apply(scores, plan, step, keys.memory, warp_, [](auto&) {});
    release(step, keys, queries);
    if (step.has(Step::kHidesSome) && !parts.visible.all_in_warp()) parts.visible.hide_others(scores);
    // A first step always moves its peaks, and decoding waits for memory, not for arithmetic.
    softmax.absorb(scores, scale, T::kTeams * T::kWarpgroups == 1 || step.has(Step::kBegins));
    if constexpr (T::kChangesScores) {
      if (plan.dropout.active) parts.kept.zero_others(scores);
    }
  }

  // Saves a row's stats, and returns what its sums are to be multiplied by. A part is left for the merge to finish.
  LIGHTOP_DEVICE float finish_row(const RunningSoftmax& softmax, int half, const Task& task) const {
    const AttentionPlan& plan = job_.plan;
    const RowPlace<T> place(job_, task, lane_row(warp_, half));
    auto save = [&](float first, float second) {
      if (!job_.results[1].rows || !place.exists || lane_in_quad() > 1) return;
      reinterpret_cast<float*>(place.in_result(job_, task, 1))[lane_in_quad()] = lane_in_quad() ? second : first;
    };
    float peak = softmax.peak[half], total = softmax.total[half], factor = plan.dropout.kept_scale;
    sum_over_lanes(kQuad, total);
    if (job_.schedule.parts.value > 1) return save(peak, total), 1;
    if (plan.sinks) factor *= gpu::absorb_sink(gpu::sink_of(plan, place.head), peak, total);
    save(peak, total == 0 ? -INFINITY : -__log2f(total));
    return total == 0 ? 0 : __fdividef(factor, total);
  }

  LIGHTOP_DEVICE void store(Fragment<T::kValueDepth>& sums, const float* factors, const Task& task) const {
    store_result<T::kDtype>(sums, factors, task.filler, job_.results[0], [&](int half) {
      const RowPlace<T> place(job_, task, lane_row(warp_, half));
      return place.exists ? place.in_result(job_, task, 0) : nullptr;
    });
  }

  const Job& job_;
  const int warp_;
  Rings<T> rings_;
};

template <Dtype kDtype, bool kChangesScores, int kWarpgroups, int... kDepths>
void enqueue_forward_among(const Form& form, const Job& job, const Launch& launch) {
  (enqueue_if_chosen<Forward, Tiling<kDtype, Pass::kForward, kChangesScores, kDepths, kWarpgroups>>(form, job, launch),
   ...);
}

template <Dtype kDtype>
void enqueue_forward(const Form& form, const Job& job, const Launch& launch) {
  enqueue_forward_among<kDtype, false, 1, 64, 128, 192, 256>(form, job, launch);
  enqueue_forward_among<kDtype, false, 2, 64, 128, 192, 256>(form, job, launch);
  enqueue_forward_among<kDtype, false, 3, 64>(form, job, launch);
  enqueue_forward_among<kDtype, true, 1, 64>(form, job, launch);
  enqueue_forward_among<kDtype, true, 2, 128, 256>(form, job, launch);
}

}  // namespace lightop::attention::hopper
