// A run is 16 consecutive positions of a row: what one thread moves when rows are copied or quantised.
#pragma once

#include "gpu/chunk.cuh"

namespace lightop::quant_gemm::gpu {

using namespace lightop::gpu;

constexpr int kRunLength = 16;

// A run of int8 values.
using ByteRun = RawChunk<kRunLength / 4>;

// `pair_at` gives a value of the run and the next, in a word's low bytes.
template <class PairAt>
LIGHTOP_DEVICE ByteRun byte_run_of_pairs(PairAt pair_at) {
  ByteRun run;
  unrolled<kRunLength / 4>([&](int i) { run.words[i] = __byte_perm(pair_at(4 * i), pair_at(4 * i + 2), 0x5410); });
  return run;
}

// `byte_at` gives each of the run's values.
template <class ByteAt>
LIGHTOP_DEVICE ByteRun make_byte_run(ByteAt byte_at) {
  return byte_run_of_pairs([&](int i) { return __byte_perm(byte_at(i), byte_at(i + 1), 0x40); });
}

// At any alignment and stride. Past `count` it is zeros, and memory is not touched.
LIGHTOP_DEVICE ByteRun load_byte_run(const char* first, int64_t count, int64_t stride = 1) {
  if (count < kRunLength || stride != 1 || !is_aligned(first, 4)) {
    return make_byte_run([&](int i) { return i < count ? first[i * stride] : 0; });
  }
  ByteRun run;
  if (is_aligned(first, kRunLength)) {
    load_words<4>(first, run.words);
  } else {
    unrolled<4>([&](int i) { load_words<1>(first + 4 * i, run.words + i); });
  }
  return run;
}

LIGHTOP_DEVICE void store_byte_run(char* first, int64_t count, const ByteRun& run) {
  if (count >= kRunLength && is_aligned(first, kRunLength)) return store_words<4>(first, run.words);
  unrolled<kRunLength>([&](int i) {
    if (i < count) first[i] = run.words[i / 4] >> 8 * (i % 4);
  });
}

}  // namespace lightop::quant_gemm::gpu
