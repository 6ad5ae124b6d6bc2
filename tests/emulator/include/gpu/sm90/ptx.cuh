// Stands in for common_kernels/gpu/sm90/ptx.cuh.
#pragma once

#include "gpu/launch.cuh"
#include "gpu/ptx.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gpu::sm90 {

inline char* aligned_shared_memory() { return emulator::dynamic_shared_memory(); }
inline void let_next_kernel_start() {}
inline void await_previous_kernel() {}
template <auto kKernel, class... Args>
void enqueue_early(const Grid& grid, const Launch& launch, const Args&... args) {
  enqueue<kKernel>(grid, launch, args...);
}

inline float fast_tanh(float x) { return emulator::approximately(std::tanh(double{x}), 1 << 11); }

}  // namespace lightop::gpu::sm90
