// The plain equivalents, for HIP, of those instructions in gpu/ptx.cuh that have one.
#pragma once

#include "gpu/chunk.cuh"

#define LIGHTOP_HAS_CLUSTERS 0

namespace lightop::gpu::ptx {

LIGHTOP_DEVICE char* dynamic_shared_memory() {
  HIP_DYNAMIC_SHARED(uint4, memory);
  return reinterpret_cast<char*>(memory);
}

LIGHTOP_DEVICE float exp2(float x) { return exp2f(x); }
LIGHTOP_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// Done at once, through registers, so there is never a batch to wait for. It reads all kBytes, or none.
template <int kBytes>
LIGHTOP_DEVICE void copy_async(uint32_t shared, const char* global, int source_bytes) {
  constexpr int kWords = kBytes / 4;
  uint32_t words[kWords] = {};
  if (source_bytes > 0) load_words<kWords>(global, words);
  unrolled<kWords>([&](int i) {
    const int wanted = source_bytes - 4 * i;
    if (wanted < 4) words[i] &= wanted > 0 ? (1u << 8 * wanted) - 1 : 0;
  });
  store_words<kWords>(static_cast<char*>(__cvta_shared_to_generic(shared)), words);
}

LIGHTOP_DEVICE void end_copy_batch() {}

template <int kStillInFlight>
LIGHTOP_DEVICE void await_copy_batches() {}

// A hint, which these cards cannot take.
LIGHTOP_DEVICE void prefetch(const char*) {}
LIGHTOP_DEVICE void let_next_kernel_start() {}

// A block has one barrier, so all its warps must call this equally often.
LIGHTOP_DEVICE void sync_at_barrier(int /*number*/, int /*threads*/) { __syncthreads(); }

}  // namespace lightop::gpu::ptx
