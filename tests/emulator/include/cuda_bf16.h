#pragma once

struct alignas(4) __nv_bfloat162 {
  uint16_t x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  auto rounded = [](float value) -> uint16_t {
    const uint32_t bits = __float_as_uint(value);
    return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
  };
  return {rounded(x), rounded(y)};
}

inline __nv_bfloat162 __hmul2(__nv_bfloat162 a, __nv_bfloat162 b) {
  auto widened = [](uint32_t bits) { return __uint_as_float(bits << 16); };
  return __floats2bfloat162_rn(widened(a.x) * widened(b.x), widened(a.y) * widened(b.y));
}

inline __nv_bfloat162 __hsub2(__nv_bfloat162 a, __nv_bfloat162 b) {
  auto widened = [](uint32_t bits) { return __uint_as_float(bits << 16); };
  return __floats2bfloat162_rn(widened(a.x) - widened(b.x), widened(a.y) - widened(b.y));
}
