// Sums over the threads that share a row, in a fixed order, and gives each of them the result.
//
// Lanes combine by shuffles. Warps then post their totals to a mailbox and meet once: at a barrier of
// their own group, or across a cluster at an mbarrier that counts the posted bytes. A cluster barrier would
// also wait for the previous row's stores to reach memory. Two mailboxes alternate, so nothing has to wait
// for the last reader.
#pragma once

#include "gpu/row_plan.h"
#include "gpu/warp.cuh"

namespace lightop::gpu {

class RowReducer {
 public:
  struct Shared {
    float4 mailboxes[2][kMaxClusterSize * kMaxBlockWarps];
    uint64_t mail_arrived[2];
  };

  // The whole cluster must construct it.
  LIGHTOP_DEVICE RowReducer(const RowPlan& plan, Shared& shared)
      : plan_(plan), shared_(shared), group_(threadIdx.x / plan.group_threads) {
#if __CUDA_ARCH__ >= 900
    if (plan.cluster_size == 1) return;
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address_of(&shared.mail_arrived[threadIdx.x])));
    }
    asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
                     : "memory");
#endif
  }

  // The lanes of this warp that share the row.
  LIGHTOP_DEVICE int lanes() const { return min(plan_.group_threads, kWarpSize); }

  // Each step of a group makes one call to one of the following.

  LIGHTOP_DEVICE float sum(int step, float a) const {
    sum_over_lanes(lanes(), a);
    if (row_warps() <= 1) return a;
    float total = 0;
    for_each_letter(exchange(step, {a}), [&](float4 letter) { total += letter.x; });
    sum_over_lanes(reader_lanes(), total);
    return total;
  }

  LIGHTOP_DEVICE float2 sum(int step, float a, float b) const {
    sum_over_lanes(lanes(), a, b);
    if (row_warps() <= 1) return {a, b};
    float2 total{};
    for_each_letter(exchange(step, {a, b}), [&](float4 letter) { total.x += letter.x, total.y += letter.y; });
    sum_over_lanes(reader_lanes(), total.x, total.y);
    return total;
  }

  // `own` has this thread's sums about a pivot that its lanes() agree on, and the count of all those lanes.
  LIGHTOP_DEVICE Moments<float> merge(int step, Moments<float> own, float inverse_count) const {
    sum_over_lanes(lanes(), own.sum, own.squares);
    if (row_warps() <= 1) return own;
    // A whole warp's mean is a safer pivot than the few values that `own` began with.
    own = own.about(own.pivot + own.sum * inverse_count);
    const float4* mailbox = exchange(step, {own.pivot, own.sum, own.squares, own.count});
    Moments<float> total{mailbox[0].x};
    for_each_letter(mailbox, [&](float4 letter) { total.add({letter.x, letter.y, letter.z, letter.w}); });
    sum_over_lanes(reader_lanes(), total.sum, total.squares);
    return total;
  }

 private:
  LIGHTOP_DEVICE static uint32_t address_of(const void* shared) { return __cvta_generic_to_shared(shared); }
  LIGHTOP_DEVICE int group_warps() const { return static_cast<unsigned>(plan_.group_threads) / kWarpSize; }
  LIGHTOP_DEVICE int row_warps() const { return group_warps() * plan_.cluster_size; }
  LIGHTOP_DEVICE int reader_lanes() const { return min(1 << (32 - __clz(row_warps() - 1)), kWarpSize); }

  template <class Read>
  LIGHTOP_DEVICE void for_each_letter(const float4* mailbox, Read read) const {
#pragma unroll 1
    for (int i = threadIdx.x & (reader_lanes() - 1); i < row_warps(); i += kWarpSize) read(mailbox[i]);
  }

  // Returns the letters of all the row's warps.
  LIGHTOP_DEVICE const float4* exchange(int step, float4 letter) const {
    float4* mailbox = shared_.mailboxes[step & 1];
    const int warp = threadIdx.x / kWarpSize;
#if __CUDA_ARCH__ >= 900
    if (plan_.cluster_size > 1) {
      const int rank = blockIdx.x & (plan_.cluster_size - 1);
      exchange_in_cluster(address_of(mailbox + rank * group_warps() + warp),
                          address_of(&shared_.mail_arrived[step & 1]), step >> 1 & 1, letter);
      return mailbox;
    }
#endif
    if (lane_id() == 0) mailbox[warp] = letter;
    asm volatile("bar.sync %0, %1;" ::"r"(group_ + 1), "r"(plan_.group_threads) : "memory");
    return mailbox + group_ * group_warps();
  }

#if __CUDA_ARCH__ >= 900
  LIGHTOP_DEVICE void exchange_in_cluster(uint32_t slot, uint32_t arrived, int phase, float4 letter) const {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(arrived),
                   "r"(row_warps() * static_cast<int>(sizeof letter))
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
  }
#endif

  const RowPlan& plan_;
  Shared& shared_;
  int group_;
};

}  // namespace lightop::gpu
