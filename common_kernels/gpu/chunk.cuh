// A chunk is the few consecutive elements that one thread moves with one instruction.
//
// Dtypes are run-time arguments. In a kernel built for one dtype they are constants, and the branches on
// them fold away.
#pragma once

#ifndef LIGHTOP_WITH_HIP
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "gpu/warp.cuh"

namespace lightop::gpu {

template <int kSize>
struct Chunk {
  float values[kSize];

  LIGHTOP_DEVICE float& operator[](int i) { return values[i]; }
  LIGHTOP_DEVICE float operator[](int i) const { return values[i]; }
};

// A chunk's bytes as memory holds them. A 16-bit chunk fills half of the words.
template <int kSize>
struct RawChunk {
  uint32_t words[kSize];
};

// Calls body(i) for i in [0, kCount), unrolled, so that arrays indexed by i stay in registers.
template <int kCount, class Body>
LIGHTOP_DEVICE void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

template <int kSize>
LIGHTOP_DEVICE Chunk<kSize> filled(float value) {
  Chunk<kSize> chunk;
  unrolled<kSize>([&](int i) { chunk[i] = value; });
  return chunk;
}

template <int kSize>
LIGHTOP_DEVICE void add(Chunk<kSize>& total, const Chunk<kSize>& addend) {
  unrolled<kSize>([&](int i) { total[i] += addend[i]; });
}

template <int kSize>
LIGHTOP_DEVICE void multiply(Chunk<kSize>& product, const Chunk<kSize>& factor) {
  unrolled<kSize>([&](int i) { product[i] *= factor[i]; });
}

// Passes over NaNs.
template <int kSize>
LIGHTOP_DEVICE float largest(const Chunk<kSize>& chunk) {
  float best = chunk[0];
  unrolled<kSize - 1>([&](int i) { best = fmaxf(best, chunk[i + 1]); });
  return best;
}

LIGHTOP_DEVICE float2 unpack_pair(uint32_t word, Dtype dtype) {
  if (dtype == LIGHTOP_BFLOAT16) return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
  return __half22float2(reinterpret_cast<const __half2&>(word));
}

LIGHTOP_DEVICE uint32_t pack_pair(float low, float high, Dtype dtype) {
  if (dtype == LIGHTOP_BFLOAT16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

template <int kSize>
LIGHTOP_DEVICE Chunk<kSize> unpack(const RawChunk<kSize>& raw, Dtype dtype) {
  Chunk<kSize> chunk;
  auto unpack_as = [&](Dtype narrow) {
    if (kSize == 1) chunk[0] = unpack_pair(raw.words[0], narrow).x;
    unrolled<kSize / 2>([&](int i) {
      const float2 pair = unpack_pair(raw.words[i], narrow);
      chunk[2 * i] = pair.x, chunk[2 * i + 1] = pair.y;
    });
  };
  if (dtype == LIGHTOP_FLOAT32) {
    unrolled<kSize>([&](int i) { chunk[i] = __uint_as_float(raw.words[i]); });
  } else if (dtype == LIGHTOP_BFLOAT16) {
    unpack_as(LIGHTOP_BFLOAT16);
  } else {
    unpack_as(LIGHTOP_FLOAT16);
  }
  return chunk;
}

template <int kSize>
LIGHTOP_DEVICE RawChunk<kSize> pack(const Chunk<kSize>& chunk, Dtype dtype) {
  RawChunk<kSize> raw;
  unrolled<kSize>([&](int i) { raw.words[i] = __float_as_uint(chunk[i]); });
  auto pack_as = [&](Dtype narrow) {
    if (kSize == 1) raw.words[0] = pack_pair(chunk[0], 0, narrow);
    unrolled<kSize / 2>([&](int i) { raw.words[i] = pack_pair(chunk[2 * i], chunk[2 * i + 1], narrow); });
  };
  if (dtype == LIGHTOP_BFLOAT16) {
    pack_as(LIGHTOP_BFLOAT16);
  } else if (dtype == LIGHTOP_FLOAT16) {
    pack_as(LIGHTOP_FLOAT16);
  }
  return raw;
}

// The alignment that load_whole and store_whole need.
LIGHTOP_HOST_DEVICE constexpr int chunk_alignment(int size, Dtype dtype) {
  return size == 1 ? float_bytes(dtype) : size * float_bytes(dtype) < 16 ? 8 : 16;
}

LIGHTOP_HOST_DEVICE bool is_aligned(const void* address, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) == 0;
}

template <int kWords>
LIGHTOP_DEVICE void load_words(const char* address, uint32_t* words) {
  if constexpr (kWords == 1) {
    words[0] = *reinterpret_cast<const uint32_t*>(address);
  } else if constexpr (kWords == 2) {
    const uint2 v = *reinterpret_cast<const uint2*>(address);
    words[0] = v.x, words[1] = v.y;
  } else {
    unrolled<kWords / 4>([&](int i) {
      const uint4 v = reinterpret_cast<const uint4*>(address)[i];
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    });
  }
}

template <int kWords>
LIGHTOP_DEVICE void store_words(char* address, const uint32_t* words) {
  if constexpr (kWords == 1) {
    *reinterpret_cast<uint32_t*>(address) = words[0];
  } else if constexpr (kWords == 2) {
    *reinterpret_cast<uint2*>(address) = {words[0], words[1]};
  } else {
    unrolled<kWords / 4>([&](int i) {
      reinterpret_cast<uint4*>(address)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    });
  }
}

template <int kSize>
LIGHTOP_DEVICE RawChunk<kSize> load_whole(const char* address, Dtype dtype) {
  RawChunk<kSize> raw{};
  if constexpr (kSize == 1) {
    raw.words[0] = dtype == LIGHTOP_FLOAT32 ? *reinterpret_cast<const uint32_t*>(address)
                                            : *reinterpret_cast<const uint16_t*>(address);
  } else if (dtype == LIGHTOP_FLOAT32) {
    load_words<kSize>(address, raw.words);
  } else {
    load_words<kSize / 2>(address, raw.words);
  }
  return raw;
}

template <int kSize>
LIGHTOP_DEVICE Chunk<kSize> load_floats(const float* aligned) {
  return unpack(load_whole<kSize>(reinterpret_cast<const char*>(aligned), LIGHTOP_FLOAT32), LIGHTOP_FLOAT32);
}

template <int kSize>
LIGHTOP_DEVICE void store_whole(char* address, Dtype dtype, const RawChunk<kSize>& raw) {
  if (dtype == LIGHTOP_FLOAT32) {
    store_words<kSize>(address, raw.words);
  } else if constexpr (kSize == 1) {
    *reinterpret_cast<uint16_t*>(address) = raw.words[0];
  } else {
    store_words<kSize / 2>(address, raw.words);
  }
}

// Which of a chunk's elements exist: bit i stands for element i.
using ElementSet = uint32_t;

template <int kSize>
constexpr ElementSet kAllElements = (1u << kSize) - 1;

// The elements, of a chunk that starts at column `first`, that lie in [0, width).
template <int kSize, class Int>
LIGHTOP_DEVICE ElementSet elements_within(Int first, Int width) {
  const int end = min(max(width - first, Int{0}), Int{kSize}), begin = min(max(-first, Int{0}), Int{kSize});
  return (1u << end) - 1 & ~((1u << begin) - 1);
}

template <int kSize>
LIGHTOP_DEVICE void keep_only(ElementSet elements, Chunk<kSize>& chunk, float filler = 0) {
  unrolled<kSize>([&](int i) { chunk[i] = elements >> i & 1 ? chunk[i] : filler; });
}

template <int kSize>
LIGHTOP_DEVICE void keep_only(ElementSet elements, Dtype dtype, RawChunk<kSize>& raw) {
  if (dtype == LIGHTOP_FLOAT32) {
    unrolled<kSize>([&](int i) { raw.words[i] = elements >> i & 1 ? raw.words[i] : 0; });
  } else {
    unrolled<kSize / 2>([&](int i) {
      raw.words[i] &= (elements & 1 << 2 * i ? 0xFFFF : 0) | (elements & 2 << 2 * i ? 0xFFFF0000 : 0);
    });
  }
}

// Elements outside the set are zero, and their memory is not touched.
template <int kSize>
LIGHTOP_DEVICE RawChunk<kSize> load_each(const char* address, Dtype dtype, ElementSet elements, int64_t stride) {
  RawChunk<kSize> raw{};
  if (dtype == LIGHTOP_FLOAT32) {
    unrolled<kSize>([&](int i) {
      if (elements >> i & 1) raw.words[i] = reinterpret_cast<const uint32_t*>(address)[i * stride];
    });
  } else {
    unrolled<kSize>([&](int i) {
      const uint32_t bits = elements >> i & 1 ? reinterpret_cast<const uint16_t*>(address)[i * stride] : 0;
      raw.words[i / 2] |= bits << 16 * (i % 2);
    });
  }
  return raw;
}

template <int kSize>
LIGHTOP_DEVICE bool moves_whole(const char* address, Dtype dtype, ElementSet elements, int64_t stride = 1) {
  return elements == kAllElements<kSize> && stride == 1 && is_aligned(address, chunk_alignment(kSize, dtype));
}

// Loads the elements in the set, at any alignment and stride.
template <int kSize>
LIGHTOP_DEVICE RawChunk<kSize> load_some(const char* address, Dtype dtype, ElementSet elements, int64_t stride = 1) {
  if (moves_whole<kSize>(address, dtype, elements, stride)) return load_whole<kSize>(address, dtype);
  return load_each<kSize>(address, dtype, elements, stride);
}

template <int kSize>
LIGHTOP_DEVICE void store_each(char* address, Dtype dtype, ElementSet elements, const RawChunk<kSize>& raw) {
  if (dtype == LIGHTOP_FLOAT32) {
    unrolled<kSize>([&](int i) {
      if (elements >> i & 1) reinterpret_cast<uint32_t*>(address)[i] = raw.words[i];
    });
  } else {
    unrolled<kSize>([&](int i) {
      if (elements >> i & 1) reinterpret_cast<uint16_t*>(address)[i] = raw.words[i / 2] >> 16 * (i % 2);
    });
  }
}

// Stores part of an aligned 16-bit chunk in as few pieces as it can: memory is slow to merge small writes.
template <int kCount, int kFirst = 0, int kSize>
LIGHTOP_DEVICE void store_pieces(char* address, ElementSet elements, const RawChunk<kSize>& raw) {
  constexpr ElementSet kPiece = kAllElements<kCount> << kFirst;
  if constexpr (kCount == 1) {
    if (elements & kPiece) reinterpret_cast<uint16_t*>(address)[kFirst] = raw.words[kFirst / 2] >> 16 * (kFirst % 2);
  } else if (kCount < kSize && (elements & kPiece) == kPiece) {
    store_words<kCount / 2>(address + 2 * kFirst, raw.words + kFirst / 2);
  } else if (kCount == 2 || elements & kPiece) {
    store_pieces<kCount / 2, kFirst>(address, elements, raw);
    store_pieces<kCount / 2, kFirst + kCount / 2>(address, elements, raw);
  }
}

// Stores the elements in the set, at any alignment.
template <int kSize>
LIGHTOP_DEVICE void store_some(char* address, Dtype dtype, ElementSet elements, const RawChunk<kSize>& raw) {
  if (moves_whole<kSize>(address, dtype, elements)) {
    store_whole(address, dtype, raw);
  } else {
    store_each(address, dtype, elements, raw);
  }
}

}  // namespace lightop::gpu
