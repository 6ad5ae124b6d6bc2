// Shared memory by 32-bit address, for inner loops.
#pragma once

#include "gpu/chunk.cuh"

namespace lightop::gpu {

// Left alone, the compiler works such an address out again at every use, from special registers that are
// slow to read. It cannot see through a shuffle, so this one stays in a register.
LIGHTOP_DEVICE uint32_t pinned_address(const void* shared) {
  return own_lane_value(static_cast<uint32_t>(__cvta_generic_to_shared(shared)));
}

template <class T>
LIGHTOP_DEVICE T* shared_at(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Copies `source_bytes` from global memory, and fills the rest of the kBytes with zeros.
template <int kBytes>
LIGHTOP_DEVICE void copy_async(uint32_t shared, const char* global, int source_bytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global), "n"(kBytes),
                 "r"(source_bytes)
                 : "memory");
  }
}

LIGHTOP_DEVICE void end_copy_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `pending` batches, and at most kLimit, are in flight. The instruction takes a constant.
template <int kLimit>
LIGHTOP_DEVICE void await_copies(int pending) {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLimit) : "memory");
  if constexpr (kLimit > 0) {
    if (pending < kLimit) await_copies<kLimit - 1>(pending);
  }
}

}  // namespace lightop::gpu
