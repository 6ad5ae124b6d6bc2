#include "gpu/row_plan.h"

#include <algorithm>
#include <numeric>

#include "gpu/warp.cuh"

namespace lightop::gpu {
namespace {

// Row numbers, prefetched ones included, are 32-bit in the kernels.
constexpr int64_t kMaxRows = int64_t{1} << 30;
// Bandwidth times latency for one multiprocessor. More only lengthens the queues.
constexpr int kBytesInFlight = 40 * 1024;

std::optional<RowPlan> plan_for_cluster(int cluster_size, int64_t rows, int64_t width, RowShare share,
                                        RowTraffic traffic, const DeviceInfo& device) {
  // A ragged row starts part-way into a chunk. The pattern of starts repeats after `period` rows.
  const int common = std::gcd(width, share.chunk_size), period = share.chunk_size / common;
  const int64_t threads = ceil_div(width + share.chunk_size - common, share.elements * cluster_size);
  const int max_clusters = device.resident_clusters[cluster_size];
  if (threads > share.max_threads || max_clusters < period) return {};

  RowPlan plan{RowTeam::of(threads, cluster_size), share, static_cast<int>(rows), static_cast<int>(width)};

  // Few rows spread over many multiprocessors, in whole warps.
  const int max_groups = share.max_threads / plan.group_threads;
  const int groups_per_warp = ceil_div(kWarpSize, plan.group_threads);
  plan.groups = std::min<int64_t>(max_groups, round_up(ceil_div(rows, max_clusters), groups_per_warp));
  plan.clusters = std::min<int64_t>(max_clusters, ceil_div(rows, plan.groups));

  // All of a group's rows must start alike, so that each thread keeps its columns.
  plan.row_step = plan.clusters * plan.groups;
  if (rows > plan.row_step) plan.row_step -= plan.row_step % period;
  plan.whole_steps = rows / plan.row_step;
  plan.extra_rows = rows % plan.row_step;

  plan.merges_groups = plan.groups > 1 && cluster_size == 1;
  plan.partial_rows = plan.merges_groups ? plan.clusters : plan.clusters * plan.groups;

  plan.stage_bytes = traffic.tensors * share.tensor_bytes() + (traffic.scalars ? share.scalar_bytes() : 0);
  const int useful_bytes = traffic.tensors * plan.groups * plan.width / cluster_size * 16 / share.chunk_size;
  plan.stages = std::min({1 + ceil_div(kBytesInFlight, useful_bytes), kMaxStages, plan.whole_steps + 1,
                          (device.max_shared_bytes - RowTeam::kSharedBytes) / plan.stage_bytes});
  plan.ring_bytes = plan.stages * plan.stage_bytes;
  if (plan.stages == 0) return {};
  return plan;
}

// In issue slots of the busiest scheduler. Memory time is the same for every plan, so this is what differs.
// The figures are those of a norm with dropout, the form that is nearest to being bound by them.
int64_t estimated_cost(const RowPlan& plan, RowTraffic traffic) {
  constexpr int kSchedulers = 4, kLanesPerLine = 8;
  constexpr int kPerElement = 14, kSetUpPerElement = 60;
  constexpr int kPerRow = 120, kPerExchange = 50, kPerClusterExchange = 80;
  constexpr int kReductionLatency = 400;  // which other groups can hide

  const int warps = ceil_div(plan.groups * plan.group_threads, kSchedulers * kWarpSize);
  const int exchange = plan.cluster_size > 1 ? kPerClusterExchange : plan.row_warps > 1 ? kPerExchange : 0;
  // One warp's worth of slots goes to stalls, however many warps there are.
  int step = (warps + 1) * (plan.share.elements * kPerElement + kPerRow + exchange) + kReductionLatency / plan.groups;
  // Short misaligned runs waste much of each sector that they touch.
  if (!traffic.is_issue_bound && plan.ragged() && plan.group_threads < kLanesPerLine) step += step / 2;
  return int64_t{plan.whole_steps + (plan.extra_rows > 0)} * step +
         (traffic.parameters ? warps * plan.share.elements * kSetUpPerElement : 0);
}

}  // namespace

RowTeam RowTeam::of(int threads, int cluster_size) {
  threads = threads < kWarpSize ? next_power_of_two(threads) : round_up(threads, kWarpSize);
  const int warps = threads * cluster_size / kWarpSize;
  return {threads, cluster_size, threads * cluster_size, warps, std::min(next_power_of_two(warps), kWarpSize)};
}

std::optional<RowPlan> plan_rows(int64_t rows, int64_t width, const RowShare* shares, int share_count,
                                 RowTraffic traffic, const DeviceInfo& device) {
  std::optional<RowPlan> best;
  if (rows > kMaxRows) return best;
  for (const RowShare* share = shares; share < shares + share_count; ++share) {
    for (int cluster_size = 1; cluster_size <= kMaxClusterSize; cluster_size *= 2) {
      auto plan = plan_for_cluster(cluster_size, rows, width, *share, traffic, device);
      if (!plan) continue;
      plan->share_index = share - shares;
      if (!best || estimated_cost(*plan, traffic) < estimated_cost(*best, traffic)) best = plan;
      // A lone group may leave a third of its block idle, and then smaller pieces of several rows pack better.
      if (plan->group_threads <= share->max_threads / 2) break;
    }
  }
  return best;
}

}  // namespace lightop::gpu
