// What the query side does with the logits' gradient for the sake of a bias.
#pragma once

#include "attention/sm90/feed.cuh"
#include "attention/sm90/fragment.cuh"

namespace lightop::attention::hopper {

template <class T>
class BiasGradients {
 public:
  LIGHTOP_DEVICE BiasGradients(const Job& job, char* team_memory, int team, int warp)
      : job_(job),
        team_(team),
        warp_(warp),
        diagonals_(reinterpret_cast<Diagonals*>(team_memory + T::kDiagonals)[warp]) {
    if constexpr (T::kDiagonalsBytes > 0) {
      constexpr int kFloats = sizeof(Diagonals) / sizeof(float);
      for (int i = lane_id(); i < kFloats; i += kWarpSize) reinterpret_cast<float*>(&diagonals_)[i] = 0;
      __syncwarp();
    }
  }

  LIGHTOP_DEVICE void begin_task(const Task& task) {
    if (!job_.relative_partials) return;
    const Schedule& schedule = job_.schedule;
    const int first_team = task.head * schedule.tiles * schedule.minor.value / schedule.run;
    const int64_t team = task.head * job_.teams_per_head + team_in_grid(team_) - first_team;
    partials_ = job_.relative_partials +
                (team * T::kWarpgroups * kWarpgroupWarps + warp_ - task.head) * job_.plan.table_width();
  }

  LIGHTOP_DEVICE void store_dense(const Operand<kPanel>& grad, const Task& task, const Step& step) const {
    const Result& result = job_.results[1];
    if (!result.rows) return;
    unrolled<2>([&](int half) {
      const RowPlace<T> place(job_, task, lane_row(warp_, half));
      char* first = place.exists ? place.in_result(job_, task, 1) + 2 * step.column : nullptr;
      store_row(grad, half, first, result.width - step.column);
    });
  }

  // A lane adds up its own two rows, and the warp the eight that are left, by reading each one further along. Only this
  // warp adds to its row of the partial sums, so their order is fixed.
  LIGHTOP_DEVICE void add_relative(Fragment<kPanel>& grad, const Task& task, const Step& step) const {
    if (!job_.relative_partials) return;
    constexpr int kGroups = kPanel / 8, kSums = kPanel + kWarpRows - 1;
    // Past the last query or key a gradient may be NaN, and lies on the diagonal of scores that exist.
    const int queries = task.band.queries - task.row, keys = job_.plan.keys - step.column;
    if (queries < T::kRows || keys < kPanel) {
      grad.for_each([&](int half, int j, float& value) {
        value = lane_row(warp_, half) < queries && j / 2 * 8 + 2 * lane_in_quad() + j % 2 < keys ? value : 0;
      });
    }
    auto* own = reinterpret_cast<float2*>(diagonals_.rows[lane_id() / kQuad] + Diagonals::kMargin) + lane_in_quad();
    unrolled<kGroups + 1>([&](int group) {
      auto sum = [&](int j) {
        return group == 0 ? grad(1, j) : group == kGroups ? grad(0, j - 2) : grad(1, j) + grad(0, j - 2);
      };
      own[group * kQuad] = {sum(2 * group), sum(2 * group + 1)};
    });
    __syncwarp();
    float* partial = partials_ + step.diagonal - (warp_ * kWarpRows + kWarpRows - 1);
    unrolled<ceil_div(kSums, kWarpSize)>([&](int round) {
      const int diagonal = round * kWarpSize + lane_id();
      if (diagonal >= kSums) return;
      float sum = 0;
      unrolled<8>([&](int row) { sum += diagonals_.rows[row][diagonal + row + 1]; });
      atomicAdd(partial + diagonal, sum);
    });
    __syncwarp();
  }

 private:
  const Job& job_;
  const int team_, warp_;
  Diagonals& diagonals_;
  float* partials_;  // so that a step's place in the relative table is its place in this warp's row
};

}  // namespace lightop::attention::hopper
