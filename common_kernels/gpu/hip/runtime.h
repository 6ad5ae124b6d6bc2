// HIP's runtime, by the CUDA names that the shared launch code calls it.
#pragma once

#include <hip/hip_runtime_api.h>

namespace lightop::gpu {

using cudaError_t = hipError_t;
using cudaStream_t = hipStream_t;

constexpr auto& cudaGetDevice = hipGetDevice;
constexpr auto& cudaSetDevice = hipSetDevice;
constexpr auto& cudaMemsetAsync = hipMemsetAsync;

struct DeviceInfo;
// Fails, saying how to mend it, if this build cannot run on the device.
DeviceInfo query(int device_index);

}  // namespace lightop::gpu
