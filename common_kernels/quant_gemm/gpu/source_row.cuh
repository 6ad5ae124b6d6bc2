// Reads a row of activations run by run, as float32, and quantises it.
#pragma once

#include "gpu/block_reducer.cuh"
#include "gpu/launch.cuh"
#include "gpu/math.cuh"
#include "gpu/matrix.cuh"
#include "quant_gemm/gpu/runs.cuh"
#include "quant_gemm/rounding.h"

namespace lightop::quant_gemm::gpu {

using FloatRun = Chunk<kRunLength>;
constexpr int kMostRowThreads = kIsHip ? kMaxReducedThreads : 1024;

// One block takes a row, and a thread every so many of its runs.
inline Grid row_grid(int64_t rows, int64_t width, int least_runs = 1) {
  const int64_t threads = round_up(ceil_div(width, least_runs * kRunLength), kWarpSize);
  return task_grid(rows, std::clamp<int64_t>(threads, kWarpSize, kMaxReducedThreads));
}

// A thread's start costs as much as a run, so it takes several where there are rows enough to fill the card.
inline int runs_for_each_thread(int64_t rows, const Launch& launch) {
  return rows >= 16 * device_of(launch).multiprocessors ? 4 : 1;
}

// Positions past the width are zeros.
struct SourceRow {
  // The input channel that a position of `order` stands for, or -1.
  LIGHTOP_DEVICE int channel_at(int64_t position) const {
    const int channel = order[position];
    return channel >= 0 && channel < width ? channel : -1;
  }

  LIGHTOP_DEVICE ByteRun bytes(int64_t first) const {
    if (!order) return load_byte_run(data + first * stride, width - first, stride);
    return make_byte_run([&](int i) {
      const int channel = channel_at(first + i);
      return channel >= 0 ? data[channel * stride] : 0;
    });
  }

  // With `is_gated` the row is twice as wide, and gives silu(first half) * second half.
  LIGHTOP_DEVICE FloatRun floats(int64_t first, bool is_gated = false) const {
    FloatRun run = load(data, first);
    if (!is_gated) return run;
    const FloatRun up = load(data + width * stride * float_bytes(dtype), first);
    unrolled<kRunLength>([&](int i) { run[i] = silu(run[i]) * up[i]; });
    return run;
  }

  LIGHTOP_DEVICE void prefetch(int64_t first, bool is_gated) const {
    if (first >= width) return;
    ptx::prefetch(data + first * stride * float_bytes(dtype));
    if (is_gated) ptx::prefetch(data + (width + first) * stride * float_bytes(dtype));
  }

  const char* data;
  Dtype dtype;
  int64_t width, stride;
  const int* order;

 private:
  LIGHTOP_DEVICE FloatRun load(const char* row, int64_t first) const {
    const char* const start = row + first * stride * float_bytes(dtype);
    if (!order && first + kRunLength <= width && stride == 1 && is_aligned(start, 16)) {
      return unpack(load_whole<kRunLength>(start, dtype), dtype);
    }
    return load_slowly(*this, row, first);
  }

  static __device__ __noinline__ FloatRun load_slowly(SourceRow source, const char* row, int64_t first) {
    FloatRun run;
    unrolled<kRunLength>([&](int i) {
      const int64_t channel = source.order ? source.channel_at(first + i) : first + i < source.width ? first + i : -1;
      const char* const address = row + channel * source.stride * float_bytes(source.dtype);
      run[i] = unpack(channel >= 0 ? load_whole<1>(address, source.dtype) : RawChunk<1>{}, source.dtype)[0];
    });
    return run;
  }
};

// The two kinds of quantised value. `pair` rounds two quotients that are within the limit, into a word's low bytes.
struct Int8Codes {
  static constexpr float kLimit = kLargestQuantum;
  // The sums' last place is 1.
  LIGHTOP_DEVICE static uint32_t pair(float first, float second) {
    return __byte_perm(__float_as_uint(first + 0x1.8p23f), __float_as_uint(second + 0x1.8p23f), 0x40);
  }
};

struct Fp8Codes {
  static constexpr float kLimit = kLargestFp8;
  LIGHTOP_DEVICE static uint32_t pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
    return ptx::fp8_pair(first, second);
#else
    return __byte_perm(code(first), code(second), 0x40);
#endif
  }

 private:
  // The sum's last place is that of the FP8, so its low bits are the mantissa, leading 1 included.
  LIGHTOP_DEVICE static uint32_t code(float value) {
    const uint32_t power = __float_as_uint(fmaxf(fabsf(value), kSmallestNormalFp8)) & 0x7F800000;
    const uint32_t mantissa = __float_as_uint(fabsf(value) + __uint_as_float(power + (kFp8DroppedBits << 23)));
    return ((power >> kFp8DroppedBits) - ((kFp8Rebias + 1) << 3) + mantissa) | (__float_as_uint(value) >> 24 & 0x80);
  }
};

template <class Codes, class QuotientAt>
LIGHTOP_DEVICE ByteRun rounded_run(QuotientAt quotient_at) {
  return byte_run_of_pairs([&](int i) { return Codes::pair(quotient_at(i), quotient_at(i + 1)); });
}

template <class Codes>
__device__ __noinline__ ByteRun quantized_slowly(FloatRun run, float scale) {
  return rounded_run<Codes>([&](int i) { return limited_quotient(run[i], scale, Codes::kLimit); });
}

// The same bits, for a scale far from underflow and overflow. One correction makes the product the true quotient.
template <class Codes>
LIGHTOP_DEVICE ByteRun quantized_quickly(const FloatRun& run, float scale, float inverse) {
  return rounded_run<Codes>([&](int i) {
    const float estimate = run[i] * inverse;
    return fmaf(fmaf(-estimate, scale, run[i]), inverse, estimate);
  });
}

// The whole block calls it. `run_at` reads the run at a position, and `store` gets the position and its codes.
// A thread keeps its first run, and reads any others again from the cache. Returns the scale.
template <class Codes, class RunAt, class Store>
LIGHTOP_DEVICE float quantize_row(int64_t positions, RunAt run_at, Store store) {
  const int64_t own_first = threadIdx.x * kRunLength, spacing = blockDim.x * kRunLength;
  // As integers, magnitudes keep their order and NaN is the largest.
  uint32_t largest = 0;
  FloatRun run;
#pragma unroll 1
  for (int64_t first = own_first + round_up(positions - own_first, spacing) - spacing; first >= own_first;
       first -= spacing) {
    run = run_at(first);
    unrolled<kRunLength>([&](int i) { largest = max(largest, __float_as_uint(run[i]) & 0x7FFFFFFFu); });
  }
  const float scale = token_scale(
      max_over_block<kMostRowThreads>(__uint_as_float(min(largest, __float_as_uint(INFINITY)))), Codes::kLimit);
  const bool is_ordinary = scale > 0x1p-60f && scale < 0x1p60f;
  const float inverse = 1 / scale;
#pragma unroll 1
  for (int64_t first = own_first; first < positions; first += spacing) {
    if (first != own_first) run = run_at(first);
    store(first, is_ordinary ? quantized_quickly<Codes>(run, scale, inverse) : quantized_slowly<Codes>(run, scale));
  }
  return scale;
}

}  // namespace lightop::quant_gemm::gpu
