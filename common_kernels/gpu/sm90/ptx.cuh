// What Hopper's kernels need beyond gpu/ptx.cuh and CUTLASS.
#pragma once

#include "gpu/launch.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gpu::sm90 {

// The block's dynamic shared memory, aligned for swizzled tiles. The kernel must have no static shared memory.
LIGHTOP_DEVICE char* aligned_shared_memory() {
  extern __shared__ __align__(kSwizzleBytes) char aligned_memory[];
  return aligned_memory;
}

// A kernel that enqueue_early launches may start once all blocks of the one before it have said so. It must wait before
// it touches memory.
LIGHTOP_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
LIGHTOP_DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <auto kKernel, class... Args>
void enqueue_early(const Grid& grid, const Launch& launch, const Args&... args) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, 0, stream_of(launch), &early, 1};
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

// Within 2^-11 of its value, which is as fine as float16.
LIGHTOP_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace lightop::gpu::sm90
