// Plain products, several to a launch where each alone would leave much of the card idle.
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/store.cuh"

namespace lightop::gemm::gpu {

void Gemm::enqueue_by_warpgroups(const Product* products, int count) {
  auto schedule_of = [&](const Product* first, int together) {
    return Schedule(first, together, true, device_of(launch_));
  };
  auto enqueue_together = [&](const Product* first, int together, const Schedule& schedule) {
    const LaunchExtras extras = next_extras(schedule.has_tail(), first->groups.axis && schedule.cluster_size == 1);
    enqueue_plans(plans_of<kMostProducts>(first, together, schedule, extras), dtype_, Store{}, launch_);
  };
  // Only the device knows how long a grouped product takes.
  if (count > 1 && std::none_of(products, products + count, [](const Product& p) { return p.groups.axis; })) {
    const Schedule shared = schedule_of(products, count);
    double apart = 0;
    for (int i = 0; i < count; ++i) apart += schedule_of(products + i, 1).time;
    if (shared.time < apart) return enqueue_together(products, count, shared);
  }
  for (int i = 0; i < count; ++i) enqueue_together(products + i, 1, schedule_of(products + i, 1));
}

}  // namespace lightop::gemm::gpu
