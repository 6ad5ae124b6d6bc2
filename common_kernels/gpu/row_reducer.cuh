// Sums over the threads that share a row, in a fixed order, and gives each of them the result.
//
// Lanes combine by shuffles. Warps then post their totals to a mailbox and meet once: at a barrier of
// their own group, or across a cluster at an mbarrier that counts the posted bytes. A cluster barrier would
// also wait for the previous row's stores to reach memory. Two mailboxes alternate, so nothing has to wait
// for the last reader.
#pragma once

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

  // The whole cluster must construct it.
  LIGHTOP_DEVICE RowReducer(const RowPlan& plan, Shared& shared)
      : plan_(plan), first_mailbox_(pinned_address(&shared.mailboxes[0][0] + threadIdx.y * (plan.row_warps + 1))) {
#if __CUDA_ARCH__ >= 900
    if (plan.cluster_size == 1) return;
    if (threadIdx.x < 2) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(mailbox(threadIdx.x)));
    asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
                     : "memory");
#endif
  }

  // The lanes of this warp that share the row.
  LIGHTOP_DEVICE int lanes() const { return min(plan_.group_threads, kWarpSize); }

  // Each step of a group makes one call to one of the following.

  LIGHTOP_DEVICE float sum(int step, float a) const {
    if (plan_.row_warps <= 1) return sum_over_lanes(plan_.group_threads, a), a;
    sum_over_lanes(kWarpSize, a);
    float total = 0;
    for_each_letter(exchange(step, {a}), [&](float4 letter) { total += letter.x; });
    sum_over_lanes(plan_.merging_lanes, total);
    return total;
  }

  LIGHTOP_DEVICE float2 sum(int step, float a, float b) const {
    if (plan_.row_warps <= 1) return sum_over_lanes(plan_.group_threads, a, b), float2{a, b};
    sum_over_lanes(kWarpSize, a, b);
    float2 total{};
    for_each_letter(exchange(step, {a, b}), [&](float4 letter) { total.x += letter.x, total.y += letter.y; });
    sum_over_lanes(plan_.merging_lanes, total.x, total.y);
    return total;
  }

  // `own` has this thread's sums about a pivot that its lanes() agree on, and the count of all those lanes.
  LIGHTOP_DEVICE Moments<float> merge(int step, Moments<float> own, float inverse_count) const {
    if (plan_.row_warps <= 1) return sum_over_lanes(plan_.group_threads, own.sum, own.squares), own;
    sum_over_lanes(kWarpSize, own.sum, own.squares);
    // A whole warp's mean is a safer pivot than the few values that `own` began with.
    own = own.about(own.pivot + own.sum * inverse_count);
    const float4* letters = exchange(step, {own.pivot, own.sum, own.squares, own.count});
    Moments<float> total{letters[0].x};
    for_each_letter(letters, [&](float4 letter) { total.add({letter.x, letter.y, letter.z, letter.w}); });
    sum_over_lanes(plan_.merging_lanes, total.sum, total.squares);
    return total;
  }

 private:
  LIGHTOP_DEVICE uint32_t mailbox(int step) const { return first_mailbox_ + (step & 1) * kMailboxSlots * kSlotBytes; }

  template <class Read>
  LIGHTOP_DEVICE void for_each_letter(const float4* letters, Read read) const {
    const int own = threadIdx.x & (plan_.merging_lanes - 1);
    if (own < plan_.row_warps) read(letters[own]);
#pragma unroll 1
    for (int first = kWarpSize; first < plan_.row_warps; first += kWarpSize) {
      if (first + own < plan_.row_warps) read(letters[first + own]);
    }
  }

  // Returns the letters of all the row's warps.
  LIGHTOP_DEVICE const float4* exchange(int step, float4 letter) const {
    const uint32_t letters = mailbox(step) + kSlotBytes;
    const uint32_t own = letters + (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize * kSlotBytes;
#if __CUDA_ARCH__ >= 900
    if (plan_.cluster_size > 1) {
      exchange_in_cluster(own, mailbox(step), step >> 1 & 1, letter);
      return shared_at<float4>(letters);
    }
#endif
    if (lane_id() == 0) *shared_at<float4>(own) = letter;
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(plan_.group_threads) : "memory");
    return shared_at<float4>(letters);
  }

#if __CUDA_ARCH__ >= 900
  LIGHTOP_DEVICE void exchange_in_cluster(uint32_t slot, uint32_t arrived, int phase, float4 letter) const {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(arrived), "r"(plan_.row_warps * kSlotBytes)
                   : "memory");
    }
    // Lane i posts to block i.
    if (lane_id() < plan_.cluster_size) {
      asm volatile(
          "{\n"
          ".reg .b32 slot, arrived;\n"
          "mapa.shared::cluster.u32 slot, %0, %2;\n"
          "mapa.shared::cluster.u32 arrived, %1, %2;\n"
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [slot], {%3, %4, %5, %6}, [arrived];\n"
          "}" ::"r"(slot),
          "r"(arrived), "r"(lane_id()), "f"(letter.x), "f"(letter.y), "f"(letter.z), "f"(letter.w)
          : "memory");
    }
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{\n"
          ".reg .pred done;\n"
          "mbarrier.try_wait.parity.shared.b64 done, [%1], %2;\n"
          "selp.u32 %0, 1, 0, done;\n"
          "}"
          : "=r"(done)
          : "r"(arrived), "r"(phase)
          : "memory");
    }
    __syncwarp();
  }
#endif

  const RowPlan& plan_;
  uint32_t first_mailbox_;
};

}  // namespace lightop::gpu
