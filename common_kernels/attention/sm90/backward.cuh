// Attention's backward passes on Hopper. The key side is the query side transposed, with a sum for v besides:
//
//   p = exp(resident[0] first^T)     g = p * (resident[1] second^T - mean)     sums += g first     grad_v += p second
#pragma once

#include "attention/sm90/bias_gradients.cuh"
#include "attention/sm90/facts.cuh"

namespace lightop::attention::hopper {

template <class T>
class Backward {
  using Scores = Fragment<T::kColumns>;
  using Weights = Operand<T::kColumns>;
  // Score changes need the registers that the second product would be made in.
  static constexpr bool kStartsBothProducts = T::kMakesLogitGradient && !T::kChangesScores;
  static constexpr bool kStartsGradsLater = T::kMakesLogitGradient && T::kChangesScores;
  // v's sum is in flight while the logits' gradient is made, where the registers hold its operand besides.
  static constexpr bool kSumsValuesEarly = T::kMakesValueGradient && T::kColumns == kPanel;
  static constexpr bool kServesBiases = T::kChangesScores && !T::kIsKeySide;

 public:
  LIGHTOP_DEVICE Backward(const Job& job, int team, int warp)
      : job_(job), warp_(warp), rings_(team), bias_gradients_(job, rings_.memory, team, warp) {}

  LIGHTOP_DEVICE void run() {
    sm90::FullStage first;
#pragma unroll 1
    for (Step step = rings_.wait_for_step(first); !step.has(Step::kStops); step = rings_.wait_for_step(first)) {
      const Task& task = rings_.task(step.task_slot);
      facts_.begin_task(job_, task, warp_);
      if constexpr (kServesBiases) bias_gradients_.begin_task(task);
      sums_.clear(), value_sums_.clear();
      if (step.has(Step::kIsEmpty)) {
        rings_.first.release(first);
        __syncwarp();  // or ptxas takes the whole loop for divergent
      } else {
        const sm90::FullStage resident = rings_.resident.wait();
#pragma unroll 1
        for (;; step = rings_.wait_for_step(first)) {
          take_step(task, step, resident, first);
          if (step.has(Step::kEnds)) break;
        }
      }
      if constexpr (T::kMakesLogitGradient) store(sums_, job_.plan.scale, 0, task);
      if constexpr (T::kMakesValueGradient) store(value_sums_, job_.plan.dropout.kept_scale, 1, task);
    }
  }

 private:
  LIGHTOP_DEVICE void take_step(const Task& task, const Step& step, const sm90::FullStage& resident,
                                const sm90::FullStage& first) {
    // The products, and the probabilities.
    Scores scores, grads;
    sm90::FullStage second{};
    auto start_grads = [&] {
      start_scores<T, T::kValueDepth>(grads, resident.memory + T::kOtherResident, second.memory, warp_,
                                      job_.plan.value_depth);
    };
    start_scores<T, T::kDepth>(scores, resident.memory, first.memory, warp_, job_.plan.depth);
    if constexpr (kStartsBothProducts) second = rings_.second.wait(), start_grads();
    StepParts<T> parts;
    parts.prepare(job_, task, step, warp_);
    facts_.begin_step(first.memory);
    sm90::await_batches<kStartsBothProducts ? 1 : 0>();
    scores.pin();
    Weights cap_slopes, kept, rounded_grads;
    recall_probabilities(scores, cap_slopes, parts, step, first);

    // v's sum, and the probabilities' gradient if that has had to wait.
    if constexpr (kSumsValuesEarly) {
      auto drop = [&](int half, int j, float probability) { return parts.kept.times(half, j, probability); };
      kept =
          T::kChangesScores && job_.plan.dropout.active ? scores.rounded(T::kDtype, drop) : scores.rounded(T::kDtype);
    }
    if constexpr (!kStartsBothProducts) second = rings_.second.wait();
    if constexpr (kSumsValuesEarly) start_sums<T>(value_sums_, kept, second.memory);
    if constexpr (kStartsGradsLater) {
      if (job_.plan.softcap != 0) multiply_by_slopes(scores, cap_slopes);
      scores.pin();
      if constexpr (kSumsValuesEarly) sm90::await_batches<0>(), value_sums_.pin(), kept.pin();
      start_grads();
    }
    if constexpr (T::kMakesLogitGradient) {
      scores.pin();
      sm90::await_batches<kSumsValuesEarly && kStartsBothProducts ? 1 : 0>();
      grads.pin();
    }
    if (step.has(Step::kEnds)) rings_.resident.release(resident);
    if constexpr (!T::kMakesValueGradient) rings_.second.release(second);

    // The logits' gradient, and the sums of it.
    if constexpr (T::kMakesLogitGradient) {
      to_logit_gradient(grads, scores, parts);
      rounded_grads = grads.rounded(T::kDtype);
      start_sums<T>(sums_, rounded_grads, first.memory);
    }
    if constexpr (T::kMakesValueGradient && !kSumsValuesEarly) {
      kept = scores.rounded(T::kDtype);
      start_sums<T>(value_sums_, kept, second.memory);
    }
    if constexpr (kServesBiases) {
      bias_gradients_.add_relative(grads, task, step);
      bias_gradients_.store_dense(rounded_grads, task, step);
    }
    sm90::await_batches<0>();
    if constexpr (T::kMakesLogitGradient) sums_.pin(), rounded_grads.pin();
    if constexpr (T::kMakesValueGradient && !kStartsGradsLater) value_sums_.pin(), kept.pin();
    if constexpr (T::kMakesValueGradient) rings_.second.release(second);
    rings_.first.release(first);
  }

  LIGHTOP_DEVICE void recall_probabilities(Scores& scores, Weights& cap_slopes, StepParts<T>& parts, const Step& step,
                                           const sm90::FullStage& first) const {
    float scale = job_.plan.scale;
    if constexpr (T::kChangesScores) {
      auto note = [&](Scores& squashed) {
        cap_slopes = squashed.rounded(LIGHTOP_FLOAT16, [](int, int, float tanh) { return fmaf(-tanh, tanh, 1); });
      };
      scale = parts.changes.apply(scores, job_.plan, step, first.memory, warp_, note);
    }
    if (step.has(Step::kHidesSome)) parts.visible.hide_others(scores);
    if (facts_.has_bases()) {
      scores.for_each([&](int half, int j, float& score) { score = __fmul_rn(score, scale) - facts_.base(half, j); });
      scale = 1;
    }
    const float slope = scale * kLog2E;
    scores.for_each(
        [&](int half, int j, float& score) { score = ptx::exp2(fmaf(score, slope, facts_.offset(half, j))); });
  }

  // The slopes are float16, which spares registers and is as fine as the tanh that they come from.
  LIGHTOP_DEVICE static void multiply_by_slopes(Scores& probabilities, Weights& cap_slopes) {
    probabilities.for_each([&](int half, int j, float& probability) {
      const float2 slopes = unpack_pair(cap_slopes.pair(half, j / 2), LIGHTOP_FLOAT16);
      probability *= j % 2 ? slopes.y : slopes.x;
    });
  }

  LIGHTOP_DEVICE void to_logit_gradient(Scores& grads, Scores& probabilities, const StepParts<T>& parts) const {
    const Dropout& dropout = job_.plan.dropout;
    if constexpr (T::kChangesScores) {
      if (dropout.active) parts.kept.zero_others(grads);
    }
    grads.for_each([&](int half, int j, float& grad) {
      grad =
          probabilities(half, j) * fmaf(grad, T::kChangesScores ? dropout.kept_scale : 1, -facts_.mean_grad(half, j));
    });
  }

  // The keys past a padded sample's length get zeros.
  template <int kWidth>
  LIGHTOP_DEVICE void store(Fragment<kWidth>& sums, float factor, int index, const Task& task) const {
    const Result& result = job_.results[index];
    if (!result.rows) return;
    const int rows = T::kIsKeySide && job_.plan.key_lengths ? job_.plan.keys : task.band.queries;
    auto row_of = [&](int half) { return task.row + lane_row(warp_, half); };
    if (T::kIsKeySide && job_.plan.key_lengths) {
      sums.for_each([&](int half, int, float& sum) { sum = row_of(half) < task.band.queries ? sum : 0; });
    }
    const float factors[2] = {factor, factor};
    store_result<T::kDtype>(sums, factors, task.filler, result, [&](int half) {
      return row_of(half) < rows ? RowPlace<T>(job_, task, lane_row(warp_, half)).in_result(job_, task, index)
                                 : nullptr;
    });
  }

  const Job& job_;
  const int warp_;
  Rings<T> rings_;
  std::conditional_t<T::kIsKeySide, ColumnFacts<T>, RowFacts<T>> facts_;
  BiasGradients<T> bias_gradients_;
  Fragment<T::kDepth> sums_;
  Fragment<T::kValueDepth> value_sums_;
};

template <Dtype kDtype, Pass kPass, bool kChangesScores, int... kDepths>
void enqueue_backward_among(const Form& form, const Job& job, const Launch& launch) {
  (enqueue_if_chosen<Backward, Tiling<kDtype, kPass, kChangesScores, kDepths>>(form, job, launch), ...);
}

template <Dtype kDtype>
void enqueue_query_side(const Form& form, const Job& job, const Launch& launch) {
  enqueue_backward_among<kDtype, Pass::kQueryGradient, false, 64, 128, 192, 256>(form, job, launch);
  enqueue_backward_among<kDtype, Pass::kQueryGradient, true, 64, 128, 256>(form, job, launch);
}

template <Dtype kDtype>
void enqueue_key_side(const Form& form, const Job& job, const Launch& launch) {
  enqueue_backward_among<kDtype, Pass::kKeyAndValueGradients, false, 64, 128>(form, job, launch);
  enqueue_backward_among<kDtype, Pass::kKeyAndValueGradients, true, 64, 128>(form, job, launch);
  enqueue_backward_among<kDtype, Pass::kKeyGradient, false, 192, 256>(form, job, launch);
  enqueue_backward_among<kDtype, Pass::kKeyGradient, true, 256>(form, job, launch);
  enqueue_backward_among<kDtype, Pass::kValueGradient, false, 192, 256>(form, job, launch);
  enqueue_backward_among<kDtype, Pass::kValueGradient, true, 256>(form, job, launch);
}

}  // namespace lightop::attention::hopper
