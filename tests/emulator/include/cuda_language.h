// CUDA's keywords, vector types and intrinsics, in plain C++. Every kernel file begins with this.
#pragma once

#include <math.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <numeric>
#include <optional>
#include <sstream>
#include <vector>

#include "scheduler.h"

// The standard library uses some of these words, hence the includes above.
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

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

template <class T>
T min(T a, T b) {
  return std::min(a, b);
}
template <class T>
T max(T a, T b) {
  return std::max(a, b);
}

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int shift) {
  return (uint64_t{high} << 32 | low) >> shift;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return bytes;
}
inline int atomicAdd(int* total, int addend) { return (*total += addend) - addend; }
inline void atomicAdd(float* total, float addend) { *total += addend; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
[[gnu::noinline]] inline float __fmul_rn(float a, float b) { return a * b; }

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = emulator::kLanes) {
  const int source = (emulator::own_lane() & -width) | (lane & (width - 1));
  return __builtin_bit_cast(T, emulator::exchange(__builtin_bit_cast(uint32_t, value), source));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, emulator::own_lane() ^ distance);
}
inline bool __any_sync(unsigned, bool condition) {
  const emulator::LaneWords* lanes = emulator::share({condition});
  return std::any_of(lanes, lanes + emulator::kLanes, [](const auto& words) { return words[0]; });
}
inline void __syncwarp() { emulator::exchange(0, 0); }
inline void __syncthreads() { emulator::sync_block(0, blockDim.x * blockDim.y); }

inline size_t __cvta_generic_to_shared(const void* pointer) { return emulator::shared_address(pointer); }
inline void* __cvta_shared_to_generic(uint32_t address) { return emulator::shared_pointer(address); }
