# Adds the GPU kernels to the target lightop, compiled as HIP for LIGHTOP_HIP_ARCHS.
#
# It calls hipcc itself: CMake's HIP language refuses that wrapper, which is what Debian and Hygon's DTK both provide.
if(LIGHTOP_CUDA_ARCHS)
  message(FATAL_ERROR "A build has one kind of GPU: set LIGHTOP_CUDA_ARCHS or LIGHTOP_HIP_ARCHS, not both.")
endif()
if(NOT LIGHTOP_HIP_ARCHS MATCHES "^gfx9[0-9a-f][0-9a-f](,gfx9[0-9a-f][0-9a-f])*$")
  message(FATAL_ERROR "LIGHTOP_HIP_ARCHS must list cards with 64-lane wavefronts, such as gfx906,gfx926,gfx928; "
                      "got '${LIGHTOP_HIP_ARCHS}'")
endif()
find_program(LIGHTOP_HIPCC hipcc HINTS ENV ROCM_PATH PATHS /opt/rocm /opt/dtk PATH_SUFFIXES bin)
if(NOT LIGHTOP_HIPCC)
  message(FATAL_ERROR "LIGHTOP_HIP_ARCHS is set, but hipcc was not found. Put it on the PATH, or set ROCM_PATH.")
endif()
file(REAL_PATH ${LIGHTOP_HIPCC} hip_root)
cmake_path(SET hip_root NORMALIZE ${hip_root}/../..)
find_path(LIGHTOP_HIP_INCLUDE hip/hip_runtime_api.h HINTS ${hip_root} PATH_SUFFIXES include REQUIRED)
find_library(LIGHTOP_HIP_RUNTIME NAMES amdhip64 galaxyhip HINTS ${hip_root} PATH_SUFFIXES lib REQUIRED)

set(hip_definitions LIGHTOP_WITH_CUDA LIGHTOP_WITH_HIP)
list(TRANSFORM hip_definitions PREPEND -D OUTPUT_VARIABLE hip_flags)
string(REPLACE "," ";" hip_targets ${LIGHTOP_HIP_ARCHS})
list(TRANSFORM hip_targets PREPEND --offload-arch=)
# The kernels read memory as words of any type, which nvcc allows. Their unrolling is a hint that clang may not take.
list(APPEND hip_flags ${hip_targets} -std=c++17 -O3 -DNDEBUG -fPIC -fvisibility=hidden -fno-strict-aliasing
     -Wno-pass-failed -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_BINARY_DIR})
if(LIGHTOP_WERROR)
  list(APPEND hip_flags -Werror)
endif()

foreach(source IN LISTS gpu_sources hip_kernel_sources)
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
  string(REPLACE "/" "." object ${name}.o)
  # Left alone, hipcc hands over to nvcc wherever it finds that.
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building HIP object ${name}"
                     COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${CMAKE_CXX_COMPILER_LAUNCHER} ${LIGHTOP_HIPCC}
                             ${hip_flags} -MD -MF ${object}.d -x hip -c ${source} -o ${object} VERBATIM)
  list(APPEND hip_objects ${PROJECT_BINARY_DIR}/${object})
endforeach()
# A target of their own lets them compile alongside the CPU kernels.
add_custom_target(hip_kernels DEPENDS ${hip_objects})
add_dependencies(lightop hip_kernels)

target_sources(lightop PRIVATE ${hip_objects} ${hip_sources})
set_property(SOURCE ${hip_sources} APPEND PROPERTY COMPILE_DEFINITIONS ${cuda_archs_definition})
target_compile_definitions(lightop PRIVATE ${hip_definitions} __HIP_PLATFORM_AMD__)
target_include_directories(lightop SYSTEM PRIVATE ${LIGHTOP_HIP_INCLUDE})
target_link_libraries(lightop PRIVATE ${LIGHTOP_HIP_RUNTIME})
