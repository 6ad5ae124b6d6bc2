# liblightop.so with its CUDA kernels compiled as C++ and run on the CPU, so that a machine without a GPU can test them.
cmake_minimum_required(VERSION 3.24)
project(lightop_emulator LANGUAGES CXX)

option(LIGHTOP_EMULATE_HIP "Emulate the HIP build, on a card with 64 lanes" OFF)

set(CMAKE_BUILD_TYPE Emulated)
set(CMAKE_CXX_FLAGS_EMULATED -O1)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(kernels ${PROJECT_SOURCE_DIR}/../../common_kernels)
add_subdirectory(${kernels} kernels)

include(${kernels}/cmake/sources.cmake)
if(LIGHTOP_EMULATE_HIP)
  set(cuda_sources ${gpu_sources} ${hip_kernel_sources} ${hip_sources})
  set(definitions LIGHTOP_WITH_HIP)
  set(arch gfx906)
  # The suite knows a HIP build by what lightop_cuda_archs says.
  set(api SOURCE ${kernels}/runtime/api.cpp DIRECTORY ${kernels} PROPERTY COMPILE_DEFINITIONS)
  get_property(api_definitions ${api})
  list(TRANSFORM api_definitions REPLACE "ARCHS=.*" "ARCHS=\"${arch}\"")
  set_property(${api} ${api_definitions})
else()
  list(FILTER sm80_sources EXCLUDE REGEX "/conv/sm80/")  # which is built on CUTLASS
  list(FILTER sm90_sources INCLUDE REGEX "/attention/sm90/")
  set_source_files_properties(${sm90_sources} PROPERTIES COMPILE_DEFINITIONS
                              "__CUDA_ARCH_FEAT_SM90_ALL;has_warpgroups=has_emulated_warpgroups")
  set(cuda_sources ${gpu_sources} ${sm80_sources} ${sm90_sources} no_tensor_cores.cpp)
  set(hiding_folder include)
  set(arch emulated)
endif()
add_library(emulated OBJECT ${cuda_sources} scheduler.cpp runtime.cpp hopper.cpp)
set_source_files_properties(hopper.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_target_properties(emulated PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden CXX_STANDARD 17)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-include;cuda_language.h")
# Coming first, this folder hides gpu/ptx.cuh. HIP's plain equivalents run as they are.
target_include_directories(emulated PRIVATE ${hiding_folder} ${kernels} include ${kernels}/include
                                            ${PROJECT_BINARY_DIR}/kernels)
target_compile_definitions(emulated PRIVATE LIGHTOP_CUDA_ARCHS="${arch}" ${definitions})
# A stray or misaligned access ends the process. The sanitizer cannot follow the threads' stacks, so it leaves them out.
target_compile_options(emulated PRIVATE -fno-strict-aliasing -U_FORTIFY_SOURCE -fsanitize=address,alignment
                                        -fno-sanitize-recover=all --param=asan-stack=0 -fno-sanitize-address-use-after-scope)

target_include_directories(lightop PRIVATE include)
target_compile_definitions(lightop PRIVATE LIGHTOP_WITH_CUDA ${definitions})
target_link_libraries(lightop PRIVATE emulated)
target_link_options(lightop PRIVATE -fsanitize=address,alignment)
