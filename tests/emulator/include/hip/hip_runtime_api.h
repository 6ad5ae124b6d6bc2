// The part of HIP's runtime that lightop calls, on the emulated CUDA one.
#pragma once

#include <cuda_runtime_api.h>

#include <utility>

using hipError_t = cudaError_t;
using hipStream_t = cudaStream_t;
constexpr hipError_t hipSuccess = cudaSuccess;

struct hipDeviceProp_t {
  const char* gcnArchName;
  int multiProcessorCount;
  size_t sharedMemPerBlock;
};

inline constexpr auto& hipGetDevice = cudaGetDevice;
inline constexpr auto& hipSetDevice = cudaSetDevice;
inline constexpr auto& hipMemsetAsync = cudaMemsetAsync;
inline constexpr auto& hipGetErrorString = cudaGetErrorString;
hipError_t hipGetDeviceCount(int* count);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device);

inline hipError_t last_launch_error = hipSuccess;
inline hipError_t hipGetLastError() { return std::exchange(last_launch_error, hipSuccess); }

template <class Kernel, class... Args>
void hipLaunchKernelGGL(Kernel kernel, dim3 blocks, dim3 threads, size_t shared_bytes, hipStream_t stream,
                        const Args&... args) {
  last_launch_error = launch_emulated({blocks, threads, shared_bytes, stream, nullptr, 0}, [&] { kernel(args...); });
}
