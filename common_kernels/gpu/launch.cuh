// Launches kernels on the call's stream.
#pragma once

#include <algorithm>
#include <atomic>

#include "gpu/device.h"
#include "gpu/warp.cuh"
#include "runtime/launch.h"
#include "runtime/tensor.h"

namespace lightop::gpu {

// A second sweep goes last to first, to find the end of the first still in L2.
enum class Order { kAscending, kDescending };

// A kernel that reduces and then uses the result does both at once where a block has all that it reduces.
// Otherwise it is launched twice, and the first launch leaves records for the second.
enum class Phases { kMeasure, kApply, kBoth };

struct Grid {
  dim3 blocks, threads;
  int shared_bytes = 0;
  int cluster_size = 1;
  // Only where has_warpgroups, and for a kernel that calls ptx::await_previous_kernel. It pays where that kernel has
  // something to fetch meanwhile. Persistent grids that fill the register file were up to 10 us slower for it.
  bool starts_early = false;
};

inline const DeviceInfo& device_of(const Launch& launch) { return device_info(launch.context().device_index); }

inline cudaStream_t stream_of(const Launch& launch) { return static_cast<cudaStream_t>(launch.context().stream); }

// These do nothing while sizing.
inline void fill_zero(void* data, size_t bytes, const Launch& launch) {
  if (bytes > 0 && !launch.sizing()) check(cudaMemsetAsync(data, 0, bytes, stream_of(launch)), "clearing memory");
}

inline void fill_zero(const Tensor& output, const Launch& launch) {
  if (output) fill_zero(output.data(), output.elements() * dtype_bytes(output.dtype()), launch);
}

// Along a grid's x axis, where HIP counts threads in 32 bits.
constexpr int64_t most_blocks(int block_threads) { return kIsHip ? UINT32_MAX / block_threads : INT32_MAX; }

// A block for each task, or for every so many of them if one each would overflow the grid.
inline Grid task_grid(int64_t tasks, int block_threads) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  return {dim3(std::min(tasks, kMaxBlocks)), dim3(block_threads)};
}

template <class Body>
LIGHTOP_DEVICE void for_each_block_task(int64_t tasks, Body body) {
#pragma unroll 1
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) body(task);
}

// Whether this grid leaves most of the card idle, as a step of decoding does between its products.
LIGHTOP_DEVICE bool is_small_grid() { return gridDim.x * gridDim.y <= 64; }

// A grid for a kernel that strides over its work, so that no size can overflow a grid dimension.
inline Grid striding_grid(int64_t work_threads, int block_threads, const Launch& launch) {
  constexpr int kBlocksPerMultiprocessor = 32;
  const int64_t limit = kBlocksPerMultiprocessor * device_of(launch).multiprocessors;
  return {dim3(std::clamp<int64_t>(ceil_div(work_threads, block_threads), 1, limit)), dim3(block_threads)};
}

#ifdef LIGHTOP_WITH_HIP
template <auto kKernel, class... Args>
void enqueue(const Grid& grid, const Launch& launch, const Args&... args) {
  device_of(launch);                     // which refuses a card that this build has no code for
  static_cast<void>(hipGetLastError());  // an earlier error is not this launch's
  hipLaunchKernelGGL(kKernel, grid.blocks, grid.threads, grid.shared_bytes, stream_of(launch), args...);
  check(hipGetLastError(), "launching a kernel");
}
#else
template <auto kKernel, class... Args>
void enqueue(const Grid& grid, const Launch& launch, const Args&... args) {
  const DeviceInfo& device = device_of(launch);
  static std::atomic<bool> shared_limit_raised[kMaxDevices];
  if (auto& raised = shared_limit_raised[launch.context().device_index]; grid.shared_bytes > 0 && !raised) {
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, kKernel), "querying a kernel");
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.max_shared_bytes - code.sharedSizeBytes),
          "reserving shared memory");
    raised = true;
  }

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  }
  if (grid.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{grid.blocks,       grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  stream_of(launch), attributes,   count};
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}
#endif

// For a kernel whose last argument is its Phases, and which cuts what it reduces into `parts`.
template <auto kKernel, class... Args>
void enqueue_phases(int parts, const Grid& grid, const Launch& launch, const Args&... args) {
  if (parts > 1) enqueue<kKernel>(grid, launch, args..., Phases::kMeasure);
  enqueue<kKernel>(grid, launch, args..., parts > 1 ? Phases::kApply : Phases::kBoth);
}

}  // namespace lightop::gpu
