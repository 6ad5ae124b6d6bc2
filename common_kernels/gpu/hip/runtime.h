// HIP's runtime, by the CUDA names that the shared launch code calls it.
#pragma once

#include <hip/hip_runtime_api.h>

namespace lightop::gpu {

using cudaError_t = hipError_t;
using cudaStream_t = hipStream_t;

inline hipError_t cudaMemsetAsync(void* data, int value, size_t bytes, hipStream_t stream) {
  return hipMemsetAsync(data, value, bytes, stream);
}

struct DeviceInfo;
// Fails, saying how to mend it, if this build cannot run on the device.
DeviceInfo query(int device_index);

}  // namespace lightop::gpu
