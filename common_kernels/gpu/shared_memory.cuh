// Shared memory by 32-bit address, for inner loops.
#pragma once

#include "gpu/chunk.cuh"
#include "gpu/ptx.cuh"

namespace lightop::gpu {

// Left alone, nvcc works such an address out again at every use, from special registers that are
// slow to read. It cannot see through a shuffle, so this one stays in a register.
LIGHTOP_DEVICE uint32_t pinned_address(const void* shared) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  return kIsHip ? address : own_lane_value(address);
}

template <class T>
LIGHTOP_DEVICE T* shared_at(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Copies a chunk's first `elements`, and zeroes the rest.
template <int kSize>
LIGHTOP_DEVICE void copy_chunk_async(uint32_t target, const char* source, Dtype dtype, int elements = kSize) {
  if (dtype == LIGHTOP_FLOAT32) {
    ptx::copy_async<16>(target, source, 4 * elements);
  } else {
    ptx::copy_async<2 * kSize>(target, source, 2 * elements);
  }
}

// Waits until at most `pending` batches, and at most kLimit, are in flight. The instruction takes a constant.
template <int kLimit>
LIGHTOP_DEVICE void await_copies(int pending) {
  ptx::await_copy_batches<kLimit>();
  if constexpr (kLimit > 0) {
    if (pending < kLimit) await_copies<kLimit - 1>(pending);
  }
}

}  // namespace lightop::gpu
