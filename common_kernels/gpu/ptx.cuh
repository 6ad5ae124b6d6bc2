// The instructions that CUDA C++ has no words for. runtime/portable.h has those that the CPU mirrors.
#pragma once

#include "gpu/warp.cuh"

#ifdef LIGHTOP_WITH_HIP
#include "gpu/hip/instructions.cuh"
#else
#define LIGHTOP_HAS_CLUSTERS (__CUDA_ARCH__ >= 900)

namespace lightop::gpu::ptx {

LIGHTOP_DEVICE char* dynamic_shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Within two units in the last place. Subnormals count as zero.
LIGHTOP_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within one unit in the last place. Subnormals count as zero.
LIGHTOP_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// From sm_89 on. Two floats as e4m3, with ties to even, and the first in the low byte.
LIGHTOP_DEVICE uint16_t fp8_pair(float first, float second) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

// Copies `source_bytes` from global memory, and fills the rest of the kBytes with zeros.
template <int kBytes>
LIGHTOP_DEVICE void copy_async(uint32_t shared, const char* global, int source_bytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global), "n"(kBytes),
                 "r"(source_bytes)
                 : "memory");
  }
}

LIGHTOP_DEVICE void prefetch(const char* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// These three do nothing before sm_90. The address and the size are multiples of 16.
LIGHTOP_DEVICE void prefetch_bytes([[maybe_unused]] const char* global, [[maybe_unused]] int bytes) {
#if LIGHTOP_HAS_CLUSTERS
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// A grid that `starts_early` may do so once all blocks of the one before it have said this.
LIGHTOP_DEVICE void let_next_kernel_start() {
#if LIGHTOP_HAS_CLUSTERS
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until then it may only prefetch.
LIGHTOP_DEVICE void await_previous_kernel() {
#if LIGHTOP_HAS_CLUSTERS
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

LIGHTOP_DEVICE void end_copy_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillInFlight>
LIGHTOP_DEVICE void await_copy_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}

// (bits & mask) | others, which the compiler would make two instructions if both are constants.
LIGHTOP_DEVICE uint32_t masked_or(uint32_t bits, uint32_t mask, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// Each 8 lanes name the 16-byte rows of a matrix. A lane gets word (lane % 4) of row (lane / 4) of all four.
LIGHTOP_DEVICE uint4 load_matrices(uint32_t shared_row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_row)
               : "memory");
  return words;
}

// The same, with each matrix of 8 by 8 halves transposed.
LIGHTOP_DEVICE uint4 load_matrices_transposed(uint32_t shared_row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_row)
               : "memory");
  return words;
}

// Of such a matrix that the warp holds already.
LIGHTOP_DEVICE uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// The warp adds the product of 16 rows and 8 columns, each of 32 bytes, to its four sums a lane.
template <Dtype kDtype, class Sum>
LIGHTOP_DEVICE void multiply_add(Sum* sums, uint4 a, uint2 b) {
#define LIGHTOP_MMA(shape_and_types, sum)                                                                    \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])                                               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kDtype == LIGHTOP_INT8) {
    LIGHTOP_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (kDtype == LIGHTOP_FLOAT16) {
    LIGHTOP_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    LIGHTOP_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
#undef LIGHTOP_MMA
}

// A barrier for some whole warps of a block. Number 0 is that of __syncthreads.
LIGHTOP_DEVICE void sync_at_barrier(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Counts towards such a barrier, without waiting at it.
template <int kThreads>
LIGHTOP_DEVICE void arrive_at_barrier(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

#if LIGHTOP_HAS_CLUSTERS
// A byte counter is an mbarrier. Its phase ends when it has been told how many bytes to expect, and they have come.
LIGHTOP_DEVICE void init_byte_counter(uint32_t counter) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(counter));
}

// The whole cluster must call it, before any block posts to another.
LIGHTOP_DEVICE void publish_byte_counters() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
                   : "memory");
}

LIGHTOP_DEVICE void expect_bytes(uint32_t counter, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(counter), "r"(bytes) : "memory");
}

// Stores into the shared memory of a block of the cluster, and tells that block's counter.
LIGHTOP_DEVICE void post_to_block(int block, uint32_t slot, uint32_t counter, float4 value) {
  asm volatile(
      "{\n"
      ".reg .b32 slot, arrived;\n"
      "mapa.shared::cluster.u32 slot, %0, %2;\n"
      "mapa.shared::cluster.u32 arrived, %1, %2;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [slot], {%3, %4, %5, %6}, [arrived];\n"
      "}" ::"r"(slot),
      "r"(counter), "r"(block), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

LIGHTOP_DEVICE void await_bytes(uint32_t counter, int phase) {
  for (uint32_t done = 0; !done;) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "mbarrier.try_wait.parity.shared.b64 done, [%1], %2;\n"
        "selp.u32 %0, 1, 0, done;\n"
        "}"
        : "=r"(done)
        : "r"(counter), "r"(phase)
        : "memory");
  }
}
#endif

}  // namespace lightop::gpu::ptx
#endif
