// Finds the NVIDIA driver's functions. The library does not link the driver, so that it loads without one.
#pragma once

#include <cuda.h>

#include "gpu/device.h"
#include "runtime/error.h"

namespace lightop::gpu {

template <class Function>
Function* driver_function(const char* name) {
  constexpr int kSinceVersion = 12000;
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, kSinceVersion, cudaEnableDefault),
        "finding a driver function");
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "finding a driver function");
#endif
  if (!function) fail(LIGHTOP_UNSUPPORTED, "the NVIDIA driver is too old to have ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace lightop::gpu
