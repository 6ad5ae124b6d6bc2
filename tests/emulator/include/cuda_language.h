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
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int shift) {
  return (uint64_t{high} << 32 | low) >> shift;
}
inline uint32_t __funnelshift_lc(uint32_t low, uint32_t high, int shift) {
  return (uint64_t{high} << 32 | low) << min(shift, 32) >> 32;
}
inline int __clzll(uint64_t bits) { return __builtin_clzll(bits); }
template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __ldcs(const T* address) {
  return *address;
}

// Calls `function` on each field of kBits in the words.
template <int kBits, class Function, class... Words>
uint32_t by_field(Function function, Words... words) {
  constexpr uint32_t kField = (1u << kBits) - 1;
  uint32_t fields = 0;
  for (int shift = 0; shift < 32; shift += kBits) fields |= (function((words >> shift & kField)...) & kField) << shift;
  return fields;
}
inline uint32_t __vsetne4(uint32_t a, uint32_t b) { return by_field<8>(std::not_equal_to(), a, b); }
inline uint32_t __vneg2(uint32_t a) { return by_field<16>(std::negate(), a); }
inline int __vimax3_s32(int a, int b, int c) { return max(max(a, b), c); }
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) { return by_field<16>(max<uint32_t>, a, b); }
inline uint32_t __viaddmin_u16x2(uint32_t a, uint32_t b, uint32_t most) {
  return by_field<16>(min<uint32_t>, by_field<16>(std::plus(), a, b), most);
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
#define __log2f log2f  // whose name glibc has taken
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
inline bool __syncthreads_or(bool condition) {
  static bool any;
  any |= condition, __syncthreads();
  const bool result = any;
  __syncthreads(), any = false, __syncthreads();
  return result;
}

inline size_t __cvta_generic_to_shared(const void* pointer) { return emulator::shared_address(pointer); }
inline void* __cvta_shared_to_generic(uint32_t address) { return emulator::shared_pointer(address); }
