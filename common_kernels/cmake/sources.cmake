# Finds the sources. The name of a file's folder says how it is compiled, in a family and in the building blocks alike.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)

# Once, for the host.
file(GLOB host_sources CONFIGURE_DEPENDS ${root}/*/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "/simd/[^/]*$")
# For each CPU instruction set.
file(GLOB cpu_sources CONFIGURE_DEPENDS ${root}/simd/*.cpp ${root}/*/cpu/*.cpp)
# For any GPU, as CUDA or as HIP.
file(GLOB gpu_sources CONFIGURE_DEPENDS ${root}/gpu/*.cu ${root}/*/gpu/*.cu)
# For NVIDIA's tensor cores, from sm_80 up.
file(GLOB sm80_sources CONFIGURE_DEPENDS ${root}/*/sm80/*.cu)
# With Hopper's own instructions.
file(GLOB sm90_sources CONFIGURE_DEPENDS ${root}/*/sm90/*.cu)
# For a HIP build, in place of those two: its own kernels, and its host code.
file(GLOB hip_kernel_sources CONFIGURE_DEPENDS ${root}/*/hip/*.cu)
file(GLOB hip_sources CONFIGURE_DEPENDS ${root}/*/hip/*.cpp)
