#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>

#include "gpu/device.h"

#include "runtime/gpu_features.h"

namespace lightop::gemm {

bool has_fast_kernel() {
#ifdef __CUDACC__
  const char* forced = std::getenv("LIGHTOP_FORCE_MMA_SYNC");
  if (forced && *forced && std::strcmp(forced, "0") != 0) return false;
  // Attributes need no context, which would cost memory on cards that this process has no use for.
  static const bool all_are_hopper = [] {
    constexpr int kBuilt[] = {__CUDA_ARCH_LIST__};
    int count = 0, major = 0;
    bool is_hopper = std::count(std::begin(kBuilt), std::end(kBuilt), 900) && cudaGetDeviceCount(&count) == cudaSuccess;
    for (int device = 0; device < count && is_hopper; ++device) {
      is_hopper =
          cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) == cudaSuccess && major == 9;
    }
    cudaGetLastError();
    return is_hopper && count > 0;
  }();
  return all_are_hopper;
#else
  return kHasTensorCores;  // one of the emulator's cards is Hopper
#endif
}

}  // namespace lightop::gemm
