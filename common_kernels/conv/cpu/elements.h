// Single elements of any float dtype, for the CPU code that follows arbitrary strides.
#pragma once

#include "runtime/portable.h"
#include "simd/convert.h"

namespace lightop::conv::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

inline float load_element(const char* data, Dtype dtype, int64_t offset) {
  if (dtype == LIGHTOP_FLOAT32) return reinterpret_cast<const float*>(data)[offset];
  const Shorts bits{reinterpret_cast<const uint16_t*>(data)[offset]};
  return (dtype == LIGHTOP_FLOAT16 ? Float16::to_float(bits) : BFloat16::to_float(bits))[0];
}

inline void store_element(char* data, Dtype dtype, int64_t offset, float value) {
  if (dtype == LIGHTOP_FLOAT32) {
    reinterpret_cast<float*>(data)[offset] = value;
  } else {
    const Shorts bits = dtype == LIGHTOP_FLOAT16 ? Float16::from_float(Vec{value}) : BFloat16::from_float(Vec{value});
    reinterpret_cast<uint16_t*>(data)[offset] = bits[0];
  }
}

}  // namespace lightop::conv::LIGHTOP_ISA
