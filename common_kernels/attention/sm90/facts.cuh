// What backward knows of each query. The query side works it out for its rows, and leaves it for the key side.
#pragma once

#include "attention/sm90/feed.cuh"
#include "attention/sm90/scores.cuh"

namespace lightop::attention::hopper {

template <class T>
class RowFacts {
 public:
  // Queries past the end, and those that see no key, get facts that make all their probabilities zero.
  LIGHTOP_DEVICE void begin_task(const Job& job, const Task& task, int warp) {
    const AttentionPlan& plan = job.plan;
    unrolled<2>([&](int half) {
      const int row = task.row + lane_row(warp, half);
      const int token = task.row_token + min(row, task.band.queries - 1);
      auto stat = [&](int index) {
        return __ldg(reinterpret_cast<const float*>(plan.stats.address(task.sample, task.head, token, index)));
      };
      const float peak = stat(0), log2_share = stat(1), mean = mean_grad_of(job, task, token);
      const bool sees = row < task.band.queries && log2_share != -INFINITY;
      base_[half] = sees && fabsf(peak) >= kSmallPeak ? peak : 0;
      offset_[half] = sees ? __fmul_rn(base_[half] - peak, kLog2E) + log2_share : -INFINITY;
      mean_grad_[half] = row < task.band.queries ? mean : 0;
    });
    has_bases_ = in_any_lane(base_[0] != 0 || base_[1] != 0);
    if (lane_in_quad() > 0) return;
    Facts* saved = job.facts + first_facts(job, task.sample, task.head, task.row_token);
    unrolled<2>([&](int half) {
      const int row = task.row + lane_row(warp, half), i = row % kPanel;
      Facts& own = saved[row / kPanel];
      own.base[i] = base_[half], own.offset[i] = offset_[half], own.mean_grad[i] = mean_grad_[half];
    });
  }
  LIGHTOP_DEVICE void begin_step(const char*) {}

  LIGHTOP_DEVICE bool has_bases() const { return has_bases_; }
  LIGHTOP_DEVICE float base(int half, int) const { return base_[half]; }
  LIGHTOP_DEVICE float offset(int half, int) const { return offset_[half]; }
  LIGHTOP_DEVICE float mean_grad(int half, int) const { return mean_grad_[half]; }

 private:
  LIGHTOP_DEVICE static float mean_grad_of(const Job& job, const Task& task, int token) {
    const auto* y = reinterpret_cast<const uint4*>(job.plan.y.address(task.sample, task.head, token));
    const auto* grad = reinterpret_cast<const uint4*>(job.grad_y.address(task.sample, task.head, token));
    const int chunks = job.plan.value_depth / 8;
    float sum = 0;
    unrolled<T::kValueDepth / (8 * kQuad)>([&](int round) {
      const int chunk = round * kQuad + lane_in_quad();
      auto load = [&](const uint4* row) {
        const uint4 words = chunk < chunks ? __ldg(row + chunk) : uint4{};
        return unpack(RawChunk<8>{{words.x, words.y, words.z, words.w}}, T::kDtype);
      };
      const Chunk<8> own_y = load(y), own_grad = load(grad);
      unrolled<8>([&](int i) { sum = fmaf(own_y[i], own_grad[i], sum); });
    });
    sum_over_lanes(kQuad, sum);
    return sum;
  }

  float base_[2], offset_[2], mean_grad_[2];
  bool has_bases_;
};

// They come with each step's queries.
template <class T>
class ColumnFacts {
 public:
  LIGHTOP_DEVICE void begin_task(const Job&, const Task&, int) {}
  LIGHTOP_DEVICE void begin_step(const char* first_stage) {
    facts_ = reinterpret_cast<const Facts*>(first_stage + T::kFacts);
    bool has_base = false;
    unrolled<T::kColumns / kPanel>([&](int panel) {
      const float2 bases = reinterpret_cast<const float2*>(facts_[panel].base)[lane_id()];
      has_base |= bases.x != 0 || bases.y != 0;
    });
    has_bases_ = in_any_lane(has_base);
  }

  LIGHTOP_DEVICE bool has_bases() const { return has_bases_; }
  LIGHTOP_DEVICE float base(int, int j) const { return pick(facts_[j / kLaneColumns].base, j); }
  LIGHTOP_DEVICE float offset(int, int j) const { return pick(facts_[j / kLaneColumns].offset, j); }
  LIGHTOP_DEVICE float mean_grad(int, int j) const { return pick(facts_[j / kLaneColumns].mean_grad, j); }

 private:
  static constexpr int kLaneColumns = kPanel / kQuad;

  LIGHTOP_DEVICE static float pick(const float* plane, int j) {
    const float2 pair = reinterpret_cast<const float2*>(plane)[j % kLaneColumns / 2 * kQuad + lane_in_quad()];
    return j % 2 ? pair.y : pair.x;
  }

  const Facts* facts_;
  bool has_bases_;
};

}  // namespace lightop::attention::hopper
