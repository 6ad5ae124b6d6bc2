// Stands in for common_kernels/gpu/ptx.cuh.
#pragma once

#include "approximately.h"
#include "gpu/chunk.cuh"

#define LIGHTOP_HAS_CLUSTERS 1

namespace lightop::gpu::ptx {

using emulator::approximately;
using emulator::dynamic_shared_memory;
using emulator::end_copy_batch;

inline float exp2(float x) { return approximately(std::exp2(double{x}), 2); }
inline float reciprocal(float x) { return approximately(1.0 / x, 1); }

template <int kBytes>
void copy_async(uint32_t shared, const char* global, int source_bytes) {
  emulator::copy_later(emulator::shared_pointer(shared), global, source_bytes, kBytes);
}

template <int kStillInFlight>
void await_copy_batches() {
  emulator::finish_copies(kStillInFlight);
}

inline void prefetch(const char*) {}
inline void prefetch_bytes(const char*, int) {}
inline void let_next_kernel_start() {}
inline void await_previous_kernel() {}

inline uint32_t masked_or(uint32_t bits, uint32_t mask, uint32_t others) { return (bits & mask) | others; }

inline uint4 load_matrices(uint32_t shared_row) {
  const uint4 row = *reinterpret_cast<const uint4*>(emulator::shared_pointer(shared_row));
  const emulator::LaneWords* rows = emulator::share({row.x, row.y, row.z, row.w}) + emulator::own_lane() / 4;
  const int word = emulator::own_lane() % 4;
  return {rows[0][word], rows[8][word], rows[16][word], rows[24][word]};
}

inline uint32_t transpose_matrix(uint32_t word) {
  const emulator::LaneWords* lanes = emulator::share({word});
  const int row = emulator::own_lane() % 4 * 2, column = emulator::own_lane() / 4;
  auto half = [&](int own_row) { return lanes[4 * own_row + column / 2][0] >> column % 2 * 16 & 0xFFFF; };
  return half(row) | half(row + 1) << 16;
}

inline uint4 load_matrices_transposed(uint32_t shared_row) {
  const uint4 words = load_matrices(shared_row);
  return {transpose_matrix(words.x), transpose_matrix(words.y), transpose_matrix(words.z), transpose_matrix(words.w)};
}

template <Dtype kDtype>
auto dot_of_words(uint32_t a, uint32_t b) {
  if constexpr (kDtype == LIGHTOP_INT8) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
  } else {
    const float2 x = unpack_pair(a, kDtype), y = unpack_pair(b, kDtype);
    return double{x.x} * y.x + double{x.y} * y.y;
  }
}

// Four lanes hold each row of the left operand, and each column of the right.
template <Dtype kDtype, class Sum>
[[gnu::noinline]] void multiply_add(Sum* sums, uint4 a, uint2 b) {
  const emulator::LaneWords* lanes = emulator::share({a.x, a.y, a.z, a.w, b.x, b.y});
  const int lane = emulator::own_lane();
  for (int i = 0; i < 4; ++i) {
    const uint32_t *row = lanes[lane / 4 * 4].data() + i / 2, *column = lanes[(lane % 4 * 2 + i % 2) * 4].data() + 4;
    decltype(dot_of_words<kDtype>(0, 0)) sum = 0;
    for (int holder = 0; holder < 4; ++holder, row += 6, column += 6) {
      sum += dot_of_words<kDtype>(row[0], column[0]) + dot_of_words<kDtype>(row[2], column[1]);
    }
    sums[i] += sum;
  }
}

inline void sync_at_barrier(int number, int threads) { emulator::sync_block(number, threads); }

template <int kThreads>
void arrive_at_barrier(int number) {
  emulator::arrive_at_barrier(number, kThreads);
}

struct ByteCounter {
  static constexpr int32_t kNotToldYet = 1 << 20;

  static ByteCounter& at(char* pointer) { return *reinterpret_cast<ByteCounter*>(pointer); }

  void add(int bytes) {
    if ((awaited += bytes) == 0) awaited = kNotToldYet, ++phases;
  }

  int32_t awaited = kNotToldYet;
  uint32_t phases = 0;
};

inline void init_byte_counter(uint32_t counter) { ByteCounter::at(emulator::shared_pointer(counter)) = {}; }
inline void publish_byte_counters() { emulator::sync_cluster(); }

inline void expect_bytes(uint32_t counter, int bytes) {
  ByteCounter::at(emulator::shared_pointer(counter)).add(bytes - ByteCounter::kNotToldYet);
}

inline void post_to_block(int block, uint32_t slot, uint32_t counter, float4 value) {
  *reinterpret_cast<float4*>(emulator::shared_pointer_in_block(slot, block)) = value;
  ByteCounter::at(emulator::shared_pointer_in_block(counter, block)).add(-int{sizeof value});
}

inline void await_bytes(uint32_t counter, int phase) {
  const uint32_t& phases = ByteCounter::at(emulator::shared_pointer(counter)).phases;
  while (phases % 2 == static_cast<uint32_t>(phase)) emulator::wait_for_change(phases);
}

}  // namespace lightop::gpu::ptx
