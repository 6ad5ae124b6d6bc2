// What Hopper's kernels need beyond gpu/ptx.cuh and CUTLASS.
#pragma once

#include "gpu/launch.cuh"
#include "gpu/ptx.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gpu::sm90 {

// The block's dynamic shared memory, aligned for swizzled tiles. The kernel must have no static shared memory.
LIGHTOP_DEVICE char* aligned_shared_memory() {
  extern __shared__ __align__(kSwizzleBytes) char aligned_memory[];
  return aligned_memory;
}

// Within 2^-11 of its value, which is as fine as float16.
LIGHTOP_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace lightop::gpu::sm90
