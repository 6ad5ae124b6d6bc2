#include "gpu/device.h"

#include <atomic>
#include <mutex>

#include "runtime/error.h"

#ifndef LIGHTOP_WITH_HIP
#include "gpu/driver.h"
#endif

namespace lightop::gpu {
#ifndef LIGHTOP_WITH_HIP  // whose own are in gpu/hip/device.cpp
namespace {

__global__ void probe() {}

[[noreturn]] void fail_for_want_of_a_driver() {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) fail(LIGHTOP_UNSUPPORTED, "no NVIDIA driver was found");
  fail(LIGHTOP_UNSUPPORTED, "the NVIDIA driver is too old: it supports CUDA ", version / 1000, ".", version % 1000 / 10,
       ", and lightop was built with CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10,
       ". Update the driver, or rebuild lightop with an older toolkit (CUDA 12 or newer)");
}

int attribute(cudaDeviceAttr name, int device_index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device_index), "querying the device");
  return value;
}

int count_resident_clusters(int size, int shared_bytes) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(32), static_cast<size_t>(shared_bytes), nullptr, &cluster, 1};
  int count = 0;
  check(cudaOccupancyMaxActiveClusters(&count, probe, &config), "counting clusters");
  return count;
}

struct ContextFunctions {
  decltype(&cuCtxGetCurrent) get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const ContextFunctions& current_context() {
  static const ContextFunctions functions;
  return functions;
}

DeviceInfo query(int device_index) {
  const DeviceGuard guard(device_index);
  cudaFuncAttributes code;
  if (const cudaError_t result = cudaFuncGetAttributes(&code, probe); result != cudaSuccess) {
    cudaGetLastError();
    const int arch = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device_index) +
                     attribute(cudaDevAttrComputeCapabilityMinor, device_index);
    fail(LIGHTOP_UNSUPPORTED, "this sm_", arch, " device cannot run kernels built for ", LIGHTOP_CUDA_ARCHS, " (",
         cudaGetErrorString(result), "). lightop needs sm_80 or newer; rebuild it with LIGHTOP_CUDA_ARCHS=", arch);
  }
  DeviceInfo info{attribute(cudaDevAttrMultiProcessorCount, device_index),
                  attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device_index)};
  info.resident_clusters[1] = info.multiprocessors;
  // The code's version, not the card's: a new card may be running PTX built for an older one.
  if (code.ptxVersion >= 90) {
    check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, info.max_shared_bytes),
          "reserving shared memory");
    for (int size = 2; size <= kMaxClusterSize; ++size) {
      info.resident_clusters[size] = count_resident_clusters(size, info.max_shared_bytes);
    }
  }
  return info;
}

}  // namespace

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();
  if (result == cudaErrorInsufficientDriver) fail_for_want_of_a_driver();
  fail(LIGHTOP_FAILED, "CUDA failed while ", action, ": ", cudaGetErrorString(result));
}

// The guard restores the context, and not the device. A thread without a context claims to be on device 0, and
// cudaSetDevice would create one there: hundreds of megabytes, on a card that this process may have no use for.
void DeviceGuard::select(int device_index) {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  CUcontext context = nullptr;
  if (const CUresult result = current_context().get(&context); result != CUDA_SUCCESS) {
    fail(LIGHTOP_FAILED, "CUDA failed while finding the current context, with error ", result);
  }
  if (context && device == device_index) return;
  check(cudaSetDevice(device_index), "selecting the device");
  previous_ = context;
}

DeviceGuard::~DeviceGuard() {
  if (previous_) current_context().set(*previous_);
}
#endif

const DeviceInfo& device_info(int device_index) {
  static DeviceInfo devices[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  if (device_index < 0 || device_index >= kMaxDevices) {
    fail(LIGHTOP_INVALID_VALUE, "device_index must be between 0 and ", kMaxDevices - 1, ", got ", device_index);
  }
  if (!known[device_index]) {
    const std::lock_guard lock(mutex);
    if (!known[device_index]) devices[device_index] = query(device_index);
    known[device_index] = true;
  }
  return devices[device_index];
}

DeviceGuard::DeviceGuard(int device_index) { select(device_index); }

DeviceGuard::DeviceGuard(const lightop_context& context) {
  if (context.device == LIGHTOP_CUDA) select(context.device_index);
}

}  // namespace lightop::gpu
