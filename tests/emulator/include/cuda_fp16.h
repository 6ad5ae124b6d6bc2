#pragma once

#ifdef __aarch64__
using __half = __fp16;  // GCC 12 has _Float16 in C++ on x86 alone
#else
using __half = _Float16;
#endif

struct alignas(4) __half2 {
  __half x, y;
};

inline float2 __half22float2(__half2 pair) { return {static_cast<float>(pair.x), static_cast<float>(pair.y)}; }
inline __half2 __floats2half2_rn(float x, float y) { return {static_cast<__half>(x), static_cast<__half>(y)}; }
inline __half2 __hmul2(__half2 a, __half2 b) {
  return __floats2half2_rn(__half22float2(a).x * __half22float2(b).x, __half22float2(a).y * __half22float2(b).y);
}
inline __half2 __hsub2(__half2 a, __half2 b) {
  return __floats2half2_rn(__half22float2(a).x - __half22float2(b).x, __half22float2(a).y - __half22float2(b).y);
}
