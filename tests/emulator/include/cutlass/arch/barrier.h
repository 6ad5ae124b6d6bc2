#pragma once

#include "hopper.h"

namespace cutlass::arch {

// What is only declared is for the pipeline's sake, and no emulated kernel uses it.
struct ClusterTransactionBarrier : emulator::TransactionBarrier {
  using TransactionBarrier::arrive;
  using TransactionBarrier::arrive_and_expect_tx;
  void arrive(int block, bool condition);
  static void arrive_and_expect_tx(const uint64_t* barrier, int bytes);
};
void cpasync_barrier_arrive_noinc(const uint64_t* barrier);

inline void fence_barrier_init() {}

}  // namespace cutlass::arch
