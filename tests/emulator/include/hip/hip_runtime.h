// What common_kernels/gpu/hip builds on, beyond cuda_language.h, so that its own code is what runs.
#pragma once

#include "approximately.h"
#include "hip/hip_runtime_api.h"

#ifdef __aarch64__
#define _Float16 __fp16  // GCC 12 has it in C++ on x86 alone
#endif

#define HIP_DYNAMIC_SHARED(type, name) type* name = reinterpret_cast<type*>(emulator::dynamic_shared_memory())

// As in HIP 5.2, `lane` does not wrap round within its group.
template <class T>
T __shfl(T value, int lane, int width) {
  return __shfl_sync(0, value, (emulator::own_lane() & -width) + lane);
}
template <class T>
T __shfl_xor(T value, int distance) {
  return __shfl_xor_sync(0, value, distance);
}
inline bool __any(bool condition) { return __any_sync(0, condition); }

inline float __builtin_amdgcn_rcpf(float x) { return emulator::approximately(1.0 / x, 1); }
inline int __builtin_amdgcn_sdot4(int a, int b, int sum, bool /*saturates*/) {
  for (int shift = 0; shift < 32; shift += 8) sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
  return sum;
}
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_wave_barrier() { __syncwarp(); }
