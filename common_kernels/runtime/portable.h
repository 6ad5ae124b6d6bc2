// The few things that host and device code share.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lightop.h"

#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

// Kernel code runs on whichever device it is compiled for.
#if defined(__CUDACC__) || defined(__HIP__)
#define LIGHTOP_HOST_DEVICE __host__ __device__ __forceinline__
#define LIGHTOP_KERNEL_CODE __device__ __forceinline__
#else
#define LIGHTOP_HOST_DEVICE inline
#define LIGHTOP_KERNEL_CODE [[gnu::always_inline]] inline
#endif

namespace lightop {

using Dtype = int32_t;

template <class Int, class Divisor>
LIGHTOP_HOST_DEVICE constexpr Int ceil_div(Int value, Divisor divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int, class Multiple>
LIGHTOP_HOST_DEVICE constexpr Int round_up(Int value, Multiple multiple) {
  return ceil_div(value, multiple) * multiple;
}

LIGHTOP_HOST_DEVICE uint64_t wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  // nvcc would multiply in 64 bits, at the cost of a second instruction.
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

template <class Int>
constexpr Int next_power_of_two(Int value) {
  Int power = 1;
  while (power < value) power *= 2;
  return power;
}

// The size of a float32, float16 or bfloat16.
LIGHTOP_HOST_DEVICE constexpr int float_bytes(Dtype dtype) { return dtype == LIGHTOP_FLOAT32 ? 4 : 2; }

// Values of an enum, for a kernel to carry code for. Each declared enum has an Every<Name> of them all.
template <auto... kValues>
struct Choices {
  static constexpr int kCount = sizeof...(kValues);
};

// Calls body(std::integral_constant) with whichever of the options equals `value`.
template <auto... kOptions, class Value, class Body>
void with_constant(Value value, Body body) {
  ((value == kOptions ? body(std::integral_constant<Value, kOptions>{}) : void()), ...);
}

template <auto... kOptions, class Value, class Body>
void with_constant(Choices<kOptions...>, Value value, Body body) {
  with_constant<kOptions...>(value, body);
}

}  // namespace lightop
