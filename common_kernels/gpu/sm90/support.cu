#include <cstdlib>
#include <cstring>

#include "gpu/launch.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gpu {
namespace {

// Its limit tells whether the code that a device loads has wgmma, which PTX for later cards does not.
constexpr int kThreadsWithWarpgroups = 64;
__global__ void __launch_bounds__(LIGHTOP_HAS_WARPGROUPS ? kThreadsWithWarpgroups : kWarpSize) probe() {}

}  // namespace

bool has_warpgroups(const Launch& launch) {
  const char* forced = std::getenv("LIGHTOP_FORCE_MMA_SYNC");
  if (forced && *forced && std::strcmp(forced, "0") != 0) return false;
  static std::atomic<int> limits[kMaxDevices];
  device_of(launch);  // checks the index
  std::atomic<int>& limit = limits[launch.context().device_index];
  if (limit == 0) {
    const DeviceGuard guard(launch.context());
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, probe), "querying a kernel");
    limit = code.maxThreadsPerBlock;
  }
  return limit == kThreadsWithWarpgroups;
}

}  // namespace lightop::gpu
