// The parts of gpu/device.h that differ under HIP.
#include "gpu/device.h"

#include <cstring>
#include <string>

#include "runtime/error.h"

namespace lightop::gpu {

DeviceInfo query(int device_index) {
  const DeviceGuard guard(device_index);
  hipDeviceProp_t device;
  check(hipGetDeviceProperties(&device, device_index), "querying the device");
  // By name, since some runtimes end the process when asked for code that is missing. Features follow a colon.
  const std::string arch(device.gcnArchName, std::strcspn(device.gcnArchName, ":"));
  if (!std::strstr("," LIGHTOP_CUDA_ARCHS ",", ("," + arch + ",").c_str())) {
    fail(LIGHTOP_UNSUPPORTED, "this ", arch, " device cannot run kernels built for ", LIGHTOP_CUDA_ARCHS,
         ". lightop needs a gfx9 card; rebuild it with LIGHTOP_HIP_ARCHS=", arch);
  }
  DeviceInfo info{device.multiProcessorCount, static_cast<int>(device.sharedMemPerBlock), {}};
  info.resident_clusters[1] = info.multiprocessors;
  return info;
}

void check(hipError_t result, const char* action) {
  if (result == hipSuccess) return;
  static_cast<void>(hipGetLastError());
  if (int count = 0; hipGetDeviceCount(&count) != hipSuccess || count == 0) {
    fail(LIGHTOP_UNSUPPORTED, "HIP finds no GPU. Check that its driver is loaded, and that you may open /dev/kfd");
  }
  fail(LIGHTOP_FAILED, "HIP failed while ", action, ": ", hipGetErrorString(result));
}

void DeviceGuard::select(int device_index) {
  int current = 0;
  check(hipGetDevice(&current), "finding the current device");
  if (current == device_index) return;
  check(hipSetDevice(device_index), "selecting the device");
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_) static_cast<void>(hipSetDevice(*previous_));
}

}  // namespace lightop::gpu
