// What it takes to keep a tile of sums in registers.
#pragma once

#include "simd/vec.h"

namespace lightop::LIGHTOP_ISA {

// Unrolled whatever its size, since an array that is indexed by a variable cannot stay in registers.
template <int kCount, class Body>
LIGHTOP_INLINE void unrolled(Body body) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(body);
    body(std::integral_constant<int, kCount - 1>{});
  }
}

// Hides how a value came about. GCC would work out every address of a tile ahead of time, and spill them.
template <class Value>
LIGHTOP_INLINE Value opaque(Value value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Vector>
LIGHTOP_INLINE Vector opaque_vector(Vector vector) {
#ifdef __x86_64__
  asm volatile("" : "+v"(vector));
#endif
  return vector;
}

// In place and in program order. Left to itself, GCC interleaves the steps of a sum until the registers spill.
LIGHTOP_INLINE void multiply_add(Vec& sum, Vec a, Vec b) {
#ifdef __FMA__
  Vec result = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
#else
  sum += a * b;
#endif
}

// The same for 16-bit or 32-bit integers, whose sums GCC would also reorder.
template <class Vector>
LIGHTOP_INLINE void add_in_place(Vector& sum, Vector addend) {
#ifdef __AVX2__
  Vector result = sum;
  if constexpr (sizeof sum[0] == 2) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(result) : "v"(addend));
  } else {
    asm volatile("vpaddd %1, %0, %0" : "+v"(result) : "v"(addend));
  }
  sum = result;
#else
  sum = opaque_vector(sum + addend);
#endif
}

}  // namespace lightop::LIGHTOP_ISA
