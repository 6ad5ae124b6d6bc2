// The words of CUDA C++ that HIP lacks, or gives another meaning. Within lightop::gpu these hide HIP's own.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>

#define LIGHTOP_DEVICE __device__ __forceinline__

// The emulator has its own of these.
#ifdef __HIP__
#if defined(__HIP_DEVICE_COMPILE__) && !defined(__GFX9__) && __AMDGCN_WAVEFRONT_SIZE != 64
#error "lightop's HIP kernels need wavefronts of 64 lanes"
#endif

#undef __grid_constant__
#define __grid_constant__

// CUDA's second bound counts blocks on a multiprocessor, and HIP's wavefronts on each of a compute unit's four SIMDs.
#undef __launch_bounds__
#define __launch_bounds__(...) LIGHTOP_HIP_BOUNDS(__VA_ARGS__, 1, )
#define LIGHTOP_HIP_BOUNDS(threads, blocks, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(((threads) * (blocks) + 255) / 256)))

namespace lightop::gpu {

using LdsPointer = __attribute__((address_space(3))) char*;

LIGHTOP_DEVICE uint32_t __cvta_generic_to_shared(const void* pointer) { return (uintptr_t)(LdsPointer)pointer; }
LIGHTOP_DEVICE void* __cvta_shared_to_generic(uint32_t address) { return (char*)(LdsPointer)uintptr_t{address}; }

// HIP's may be fused with an addition.
LIGHTOP_DEVICE float __fmul_rn(float a, float b) {
  float product = a * b;
  asm("" : "+v"(product));
  return product;
}

}  // namespace lightop::gpu
#endif

namespace lightop::gpu {

// HIP's are classes, in which {a} fills every element.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(4) __half2 {
  _Float16 x, y;
};
struct alignas(4) __nv_bfloat162 {
  uint16_t x, y;
};

LIGHTOP_DEVICE float2 __half22float2(__half2 pair) { return {static_cast<float>(pair.x), static_cast<float>(pair.y)}; }
LIGHTOP_DEVICE __half2 __floats2half2_rn(float x, float y) {
  return {static_cast<_Float16>(x), static_cast<_Float16>(y)};
}

// Ties go to even. These cards have no instruction for it.
LIGHTOP_DEVICE uint16_t rounded_to_bfloat16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
}
LIGHTOP_DEVICE __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {rounded_to_bfloat16(x), rounded_to_bfloat16(y)};
}

// HIP's are unsigned.
LIGHTOP_DEVICE int __popc(uint32_t bits) { return __builtin_popcount(bits); }
LIGHTOP_DEVICE int __ffs(int bits) { return __builtin_ffs(bits); }

// The masks always name the whole wavefront. Older releases of HIP do not wrap `lane` round within its group.
template <class T>
LIGHTOP_DEVICE T __shfl_sync(uint64_t, T value, int lane, int width = 64) {
  return __shfl(value, lane & (width - 1), width);
}
template <class T>
LIGHTOP_DEVICE T __shfl_xor_sync(uint64_t, T value, int distance) {
  return __shfl_xor(value, distance);
}
LIGHTOP_DEVICE bool __any_sync(uint64_t, bool condition) { return __any(condition); }

// Lanes run in step, so this only stops the compiler moving accesses across it.
LIGHTOP_DEVICE void __syncwarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

}  // namespace lightop::gpu
