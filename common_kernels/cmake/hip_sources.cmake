# Sets hip_kernels to the kernel files that need no tensor cores, and hip_host_sources to what only HIP builds have.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH kernel_root)
file(GLOB hip_kernels CONFIGURE_DEPENDS RELATIVE ${kernel_root} ${kernel_root}/*/*.cu)
list(FILTER hip_kernels EXCLUDE REGEX "^(attention|quant_gemm)/")
list(APPEND hip_kernels attention/attention.cu attention/baseline.cu attention/side_passes.cu quant_gemm/quantize.cu)
list(TRANSFORM hip_kernels PREPEND ${kernel_root}/)
file(GLOB hip_host_sources CONFIGURE_DEPENDS ${kernel_root}/gpu/hip/*.cpp)
