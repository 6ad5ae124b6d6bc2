#include "gpu/row_plan.h"

#include <numeric>

#include "gpu/launch.cuh"
#include "gpu/warp.cuh"

namespace lightop::gpu {
namespace {

// Row numbers, prefetched ones included, are 32-bit in the kernels.
constexpr int64_t kMaxRows = int64_t{1} << 30;
// Bandwidth times latency for one multiprocessor. More only lengthens the queues.
constexpr int kBytesInFlight = 40 * 1024;

int next_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

std::optional<RowPlan> plan_for_cluster(int cluster_size, int64_t rows, int64_t width, RowShare share,
                                        RowTraffic traffic, const DeviceInfo& device) {
  // A ragged row starts part-way into a chunk. The pattern of starts repeats after `period` rows.
  const int common = std::gcd(width, share.chunk_size), period = share.chunk_size / common;
  const int64_t threads = ceil_div(width + share.chunk_size - common, share.elements * cluster_size);
  const int max_clusters = device.resident_clusters[cluster_size];
  if (threads > share.max_threads() || max_clusters < period) return {};

  RowPlan plan{share, static_cast<int>(width)};
  plan.cluster_size = cluster_size;
  plan.group_threads = threads < kWarpSize ? next_power_of_two(threads) : round_up(threads, kWarpSize);
  plan.row_threads = plan.group_threads * cluster_size;
  plan.row_warps = plan.row_threads / kWarpSize;
  plan.merging_lanes = std::min(next_power_of_two(plan.row_warps), kWarpSize);

  // Few rows spread over many multiprocessors, in whole warps.
  const int max_groups = share.max_threads() / plan.group_threads;
  const int groups_per_warp = ceil_div(kWarpSize, plan.group_threads);
  plan.groups = std::min<int64_t>(max_groups, round_up(ceil_div(rows, max_clusters), groups_per_warp));
  plan.clusters = std::min<int64_t>(max_clusters, ceil_div(rows, plan.groups));
  plan.busy_elements = std::min<int64_t>(rows, max_clusters * max_groups) * width;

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
                          (device.max_shared_bytes - kStaticSharedBytes) / plan.stage_bytes});
  plan.ring_bytes = plan.stages * plan.stage_bytes;
  if (plan.stages == 0) return {};
  return plan;
}

}  // namespace

std::optional<RowPlan> plan_rows(int64_t rows, int64_t width, RowShare share, RowTraffic traffic,
                                 const DeviceInfo& device) {
  if (rows > kMaxRows) return {};
  for (int cluster_size = 1; cluster_size <= kMaxClusterSize; cluster_size *= 2) {
    auto plan = plan_for_cluster(cluster_size, rows, width, share, traffic, device);
    if (!plan) continue;
    // A lone group may leave a third of its block idle. Smaller pieces of several rows pack better.
    if (plan->group_threads > share.max_threads() / 2 && cluster_size < kMaxClusterSize) {
      return busier(plan, plan_for_cluster(2 * cluster_size, rows, width, share, traffic, device));
    }
    return plan;
  }
  return {};
}

}  // namespace lightop::gpu
