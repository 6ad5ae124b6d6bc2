// What launch code needs to know about a GPU.
#pragma once

#ifdef LIGHTOP_WITH_HIP
#include "gpu/hip/runtime.h"
#else
#include <cuda.h>
#include <cuda_runtime_api.h>
#endif

#include <optional>

#include "lightop.h"

namespace lightop::gpu {

constexpr int kMaxDevices = 64;
constexpr int kMaxClusterSize = 8;

struct DeviceInfo {
  int multiprocessors;
  int max_shared_bytes;  // for one block
  // How many clusters of each size run at once, at one block to a multiprocessor. None before sm_90.
  int resident_clusters[kMaxClusterSize + 1];

  // What each may take so that `blocks` fit on a multiprocessor. The driver keeps a kilobyte for each.
  int shared_bytes_for(int blocks) const { return (max_shared_bytes + 1024) / blocks - 1024; }
};

// Fails, saying how to mend it, if this build cannot run on the device.
const DeviceInfo& device_info(int device_index);

void check(cudaError_t result, const char* action);

// Makes a device current until the end of the scope, and then leaves the thread as it found it.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device_index);
  // Does nothing for a CPU context.
  explicit DeviceGuard(const lightop_context& context);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  void select(int device_index);

#ifdef LIGHTOP_WITH_HIP
  std::optional<int> previous_;
#else
  std::optional<CUcontext> previous_;  // which is null for a thread that had none
#endif
};

}  // namespace lightop::gpu
