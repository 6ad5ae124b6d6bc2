// Runs a grid on one CPU thread. Each GPU thread is a fiber, which runs until it has to wait for others.
//
// A warp gets as far ahead of the rest as its barriers allow, and launches vary the order of blocks, warps
// and lanes. So a missing barrier, or a result that depends on the order, gives wrong or changing numbers. A barrier
// that some thread never reaches ends the process.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

#ifdef LIGHTOP_WITH_HIP
constexpr int kLanes = 64;
#else
constexpr int kLanes = 32;
#endif

void run_grid(dim3 blocks, dim3 threads, int cluster_size, size_t shared_bytes, const std::function<void()>& kernel);

[[noreturn]] void crash(const char* reason);

// Gives every lane's words, which last until this lane next shares. The whole warp must call it.
using LaneWords = std::array<uint32_t, 6>;
const LaneWords* share(const LaneWords& own);
inline uint32_t exchange(uint32_t value, int source_lane) { return share({value})[source_lane][0]; }
int own_lane();
void sync_block(int barrier, int threads);
void arrive_at_barrier(int barrier, int threads);
void sync_cluster();
void wait_for_change(const uint32_t& word);

// A variable declared __shared__ is a plain static, which is right while one block runs at a time. A cluster's blocks
// run together, so they must reach such a variable by its 32-bit address, which leads to a copy for each block.
char* dynamic_shared_memory();
uint32_t shared_address(const void* pointer);
char* shared_pointer(uint32_t address);
char* shared_pointer_in_block(uint32_t address, int block);

// The bytes arrive only when they are waited for. Until then their place holds NaNs.
void copy_later(char* target, const char* source, int source_bytes, int bytes);
void end_copy_batch();
void finish_copies(int batches_left);

}  // namespace emulator
