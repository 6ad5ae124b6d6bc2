#include "gpu/row_plan.h"

#include <numeric>

#include "gpu/launch.cuh"
#include "gpu/warp.cuh"

namespace lightop::gpu {
namespace {

// Row numbers, prefetched ones included, are 32-bit in the kernels.
constexpr int64_t kMaxRows = int64_t{1} << 30;
// Bandwidth times latency for one multiprocessor, with room to spare.
constexpr int kBytesInFlight = 48 * 1024;

int next_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

}  // namespace

std::optional<RowPlan> plan_rows(int64_t rows, int64_t width, RowShare share, RowTraffic traffic,
                                 const DeviceInfo& device) {
  // A ragged row starts part-way into a chunk. The pattern of starts repeats after `period` rows.
  const int common = std::gcd(width, share.chunk_size), period = share.chunk_size / common;
  const int64_t row_threads = ceil_div(width + share.chunk_size - common, share.elements);
  const int64_t row_blocks = ceil_div(row_threads, share.max_threads());
  if (rows > kMaxRows || row_blocks > (device.hopper_code ? kMaxClusterSize : 1)) return {};

  RowPlan plan{share, static_cast<int>(width)};
  plan.cluster_size = next_power_of_two(row_blocks);
  const int threads = ceil_div(row_threads, plan.cluster_size);
  plan.group_threads = threads < kWarpSize ? next_power_of_two(threads) : round_up(threads, kWarpSize);

  const int max_clusters = device.resident_clusters[plan.cluster_size];
  if (max_clusters < period) return {};
  // Few rows spread over many multiprocessors, in whole warps.
  const int max_groups = plan.cluster_size > 1 ? 1 : share.max_threads() / plan.group_threads;
  const int groups_per_warp = ceil_div(kWarpSize, plan.group_threads);
  plan.groups = std::min<int64_t>(max_groups, round_up(ceil_div(rows, max_clusters), groups_per_warp));
  plan.clusters = std::min<int64_t>(max_clusters, ceil_div(rows, plan.groups));

  // All of a group's rows must start alike, so that each thread keeps its columns.
  plan.row_step = plan.clusters * plan.groups;
  if (rows > plan.row_step) plan.row_step -= plan.row_step % period;
  plan.whole_steps = rows / plan.row_step;
  plan.extra_rows = rows % plan.row_step;

  plan.stage_bytes = traffic.tensors * share.tensor_bytes() + (traffic.scalars ? share.scalar_bytes() : 0);
  const int useful_bytes = traffic.tensors * plan.groups * plan.width / plan.cluster_size * 16 / share.chunk_size;
  plan.stages = std::min({1 + ceil_div(kBytesInFlight, useful_bytes), kMaxStages, plan.whole_steps + 1,
                          (device.max_shared_bytes - kStaticSharedBytes) / plan.stage_bytes});
  if (plan.stages == 0) return {};
  return plan;
}

}  // namespace lightop::gpu
