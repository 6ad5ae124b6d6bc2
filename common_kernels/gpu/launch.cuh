// Launches kernels on the call's stream.
#pragma once

#include <algorithm>
#include <atomic>

#include "gpu/device.h"
#include "runtime/launch.h"

namespace lightop::gpu {

// What a kernel may declare statically, beside the largest dynamic allocation.
constexpr int kStaticSharedBytes = 5 * 1024;

struct Grid {
  dim3 blocks, threads;
  int shared_bytes = 0;
  int cluster_size = 1;
};

inline const DeviceInfo& device_of(const Launch& launch) { return device_info(launch.context().device_index); }

inline cudaStream_t stream_of(const Launch& launch) { return static_cast<cudaStream_t>(launch.context().stream); }

inline void fill_zero(void* data, size_t bytes, const Launch& launch) {
  if (bytes > 0) check(cudaMemsetAsync(data, 0, bytes, stream_of(launch)), "clearing memory");
}

// A grid for a kernel that strides over its work, so that no size can overflow a grid dimension.
inline Grid striding_grid(int64_t work_threads, int block_threads, const Launch& launch) {
  constexpr int kBlocksPerMultiprocessor = 32;
  const int64_t limit = kBlocksPerMultiprocessor * device_of(launch).multiprocessors;
  return {dim3(std::clamp<int64_t>(ceil_div(work_threads, block_threads), 1, limit)), dim3(block_threads)};
}

// Programmatic dependent launch is not used: it gained nothing here, and it made persistent grids that fill the
// register file up to 10 us slower.
template <auto kKernel, class... Args>
void enqueue(const Grid& grid, const Launch& launch, const Args&... args) {
  const DeviceInfo& device = device_of(launch);
  static std::atomic<bool> shared_limit_raised[kMaxDevices];
  if (auto& raised = shared_limit_raised[launch.context().device_index]; grid.shared_bytes > 0 && !raised) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.max_shared_bytes - kStaticSharedBytes),
          "reserving shared memory");
    raised = true;
  }

  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  const cudaLaunchConfig_t config{grid.blocks,       grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  stream_of(launch), &cluster,     grid.cluster_size > 1 ? 1u : 0u};
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

}  // namespace lightop::gpu
