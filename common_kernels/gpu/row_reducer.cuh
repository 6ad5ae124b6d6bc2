// Reduces over the threads that share a row, in a fixed order, and gives each of them the result.
//
// Lanes combine by shuffles. Warps then post their totals to a mailbox and meet once: at a barrier of
// their own group, or across a cluster at an mbarrier that counts the posted bytes. A cluster barrier would
// also wait for the previous row's stores to reach memory. Two mailboxes alternate, so nothing has to wait
// for the last reader.
#pragma once

#include "gpu/math.cuh"
#include "gpu/row_plan.h"
#include "gpu/shared_memory.cuh"

namespace lightop::gpu {

class RowReducer {
 public:
  // A group's part of a mailbox is its mbarrier, then a letter from each of the row's warps.
  static constexpr int kSlotBytes = sizeof(float4), kMailboxSlots = (kMaxClusterSize + 1) * kMaxBlockWarps;
  struct Shared {
    float4 mailboxes[2][kMailboxSlots];
  };
  static_assert(sizeof(Shared) <= RowTeam::kSharedBytes);

  // The whole cluster must construct it.
  LIGHTOP_DEVICE RowReducer(const RowTeam& team, Shared& shared)
      : team_(team), first_mailbox_(pinned_address(&shared.mailboxes[0][0] + threadIdx.y * (team.row_warps + 1))) {
#if LIGHTOP_HAS_CLUSTERS
    if (team.cluster_size == 1) return;
    if (threadIdx.x < 2) ptx::init_byte_counter(mailbox(threadIdx.x));
    ptx::publish_byte_counters();
#endif
  }

  // The lanes of this warp that share the row.
  LIGHTOP_DEVICE int lanes() const { return min(team_.group_threads, kWarpSize); }

  // Each step of a group makes one call to one of the following.

  LIGHTOP_DEVICE float sum(int step, float a) const {
    if (team_.row_warps <= 1) return sum_over_lanes(team_.group_threads, a), a;
    sum_over_lanes(kWarpSize, a);
    float total = 0;
    for_each_letter(exchange(step, {a}), [&](float4 letter) { total += letter.x; });
    sum_over_lanes(team_.merging_lanes, total);
    return total;
  }

  LIGHTOP_DEVICE float2 sum(int step, float a, float b) const {
    if (team_.row_warps <= 1) return sum_over_lanes(team_.group_threads, a, b), float2{a, b};
    sum_over_lanes(kWarpSize, a, b);
    float2 total{};
    for_each_letter(exchange(step, {a, b}), [&](float4 letter) { total.x += letter.x, total.y += letter.y; });
    sum_over_lanes(team_.merging_lanes, total.x, total.y);
    return total;
  }

  // `own` has this thread's sums about a pivot that its lanes() agree on, and the count of all those lanes.
  LIGHTOP_DEVICE Moments<float> merge(int step, Moments<float> own, float inverse_count) const {
    if (team_.row_warps <= 1) return sum_over_lanes(team_.group_threads, own.sum, own.squares), own;
    sum_over_lanes(kWarpSize, own.sum, own.squares);
    // A whole warp's mean is a safer pivot than the few values that `own` began with.
    Moments<float> total = share_of_warps(step, own.about(own.mean(inverse_count)));
    sum_over_lanes(team_.merging_lanes, total.sum, total.squares);
    return total;
  }

  // `own` is the whole warp's, about its mean. The first warp must not be empty.
  LIGHTOP_DEVICE Moments<float> merge_warps(int step, const Moments<float>& own) const {
    if (team_.row_warps <= 1) return own;
    Moments<float> total = share_of_warps(step, own);
    sum_over_lanes(team_.merging_lanes, total.sum, total.squares, total.count);
    return total;
  }

  // `sum` is this thread's sum of exp(value - maximum), for a maximum that its lanes() agree on. Returns the
  // row's maximum, and its sum about that.
  LIGHTOP_DEVICE float2 merge_exponentials(int step, float maximum, float sum) const {
    sum_over_lanes(lanes(), sum);
    if (team_.row_warps <= 1) return {maximum, sum};
    const float4* letters = exchange(step, {maximum, sum});
    float total = 0;
    for_each_letter(letters, [&](float4 letter) { maximum = fmaxf(maximum, letter.x); });
    maximum = max_over_lanes(team_.merging_lanes, maximum);
    for_each_letter(letters, [&](float4 letter) { total += letter.y * Math::exp(letter.x - maximum); });
    sum_over_lanes(team_.merging_lanes, total);
    return {maximum, total};
  }

 private:
  LIGHTOP_DEVICE uint32_t mailbox(int step) const { return first_mailbox_ + (step & 1) * kMailboxSlots * kSlotBytes; }

  template <class Read>
  LIGHTOP_DEVICE void for_each_letter(const float4* letters, Read read) const {
    const int own = threadIdx.x & (team_.merging_lanes - 1);
    if (own < team_.row_warps) read(letters[own]);
#pragma unroll 1
    for (int first = kWarpSize; first < team_.row_warps; first += kWarpSize) {
      if (first + own < team_.row_warps) read(letters[first + own]);
    }
  }

  // This lane's share of the warps' moments, about the first one's pivot.
  LIGHTOP_DEVICE Moments<float> share_of_warps(int step, const Moments<float>& own) const {
    const float4* letters = exchange(step, {own.pivot, own.sum, own.squares, own.count});
    Moments<float> total{letters[0].x};
    for_each_letter(letters, [&](float4 letter) { total.add({letter.x, letter.y, letter.z, letter.w}); });
    return total;
  }

  // Returns the letters of all the row's warps.
  LIGHTOP_DEVICE const float4* exchange(int step, float4 letter) const {
    const uint32_t letters = mailbox(step) + kSlotBytes;
    const uint32_t own = letters + (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize * kSlotBytes;
#if LIGHTOP_HAS_CLUSTERS
    if (team_.cluster_size > 1) {
      exchange_in_cluster(own, mailbox(step), step >> 1 & 1, letter);
      return shared_at<float4>(letters);
    }
#endif
    if (lane_id() == 0) *shared_at<float4>(own) = letter;
    ptx::sync_at_barrier(threadIdx.y + 1, team_.group_threads);
    return shared_at<float4>(letters);
  }

#if LIGHTOP_HAS_CLUSTERS
  LIGHTOP_DEVICE void exchange_in_cluster(uint32_t slot, uint32_t arrived, int phase, float4 letter) const {
    if (threadIdx.x == 0) ptx::expect_bytes(arrived, team_.row_warps * kSlotBytes);
    if (lane_id() < team_.cluster_size) ptx::post_to_block(lane_id(), slot, arrived, letter);
    ptx::await_bytes(arrived, phase);
    __syncwarp();
  }
#endif

  const RowTeam& team_;
  uint32_t first_mailbox_;
};

}  // namespace lightop::gpu
