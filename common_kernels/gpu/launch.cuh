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

// Every kernel must call this before it touches global memory. On Hopper a kernel is allowed to start
// while the one before it drains, which hides the launch latency; here it waits for that one's results.
__device__ __forceinline__ void await_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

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

  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  const unsigned attribute_count = !device.hopper_code ? 0 : grid.cluster_size > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{grid.blocks,       grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  stream_of(launch), attributes,   attribute_count};
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

}  // namespace lightop::gpu
