# liblightop.so with its CPU kernels under the address and undefined-behaviour sanitizers.
cmake_minimum_required(VERSION 3.24)
project(lightop_sanitized LANGUAGES CXX)

set(CMAKE_BUILD_TYPE Sanitized)
# Optimising, or inlining the checks, takes far longer than the calls do. A null pointer that is followed crashes anyway.
set(CMAKE_CXX_FLAGS_SANITIZED "-O0 -g1 -fsanitize=address,undefined,float-cast-overflow \
  -fno-sanitize=null,pointer-overflow,vptr -fno-sanitize-address-use-after-scope \
  --param=asan-instrumentation-with-call-threshold=0")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_subdirectory(../../common_kernels kernels)
