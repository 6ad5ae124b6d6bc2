// Stands in for common_kernels/gpu/sm90/ptx.cuh.
#pragma once

#include "gpu/launch.cuh"
#include "gpu/ptx.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gpu::sm90 {

inline char* aligned_shared_memory() { return emulator::dynamic_shared_memory(); }

inline float fast_tanh(float x) { return emulator::approximately(std::tanh(double{x}), 1 << 11); }

}  // namespace lightop::gpu::sm90
