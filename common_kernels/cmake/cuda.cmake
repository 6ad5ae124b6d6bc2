# Adds the GPU kernels to the target lightop, compiled as CUDA for LIGHTOP_CUDA_ARCHS.

# Machine code for each architecture, and PTX of the newest for later cards.
string(REPLACE "," ";" archs "${LIGHTOP_CUDA_ARCHS}")
list(REMOVE_DUPLICATES archs)
list(SORT archs COMPARE NATURAL)
if(80 IN_LIST archs)
  # These cards run sm_80's machine code, and the sources are the same for all three.
  list(REMOVE_ITEM archs 86 89)
endif()
list(POP_BACK archs newest)
list(TRANSFORM archs APPEND -real)
set(CMAKE_CUDA_ARCHITECTURES ${archs} ${newest})
# nvcc looks for its runtime in lib64, and NVIDIA's Python packages put it in lib.
get_filename_component(tools "${CMAKE_CUDA_COMPILER}" DIRECTORY)
if(tools AND EXISTS "${tools}/../lib/libcudart_static.a" AND NOT EXISTS "${tools}/../lib64")
  set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS} -L\"${tools}/../lib\"")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "lightop needs CUDA 12 or newer, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}")
endif()

execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';')"
                OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)
find_path(LIGHTOP_CUTLASS_INCLUDE cute/tensor.hpp HINTS ${python_path} PATH_SUFFIXES cutlass_library/source/include)
if(NOT LIGHTOP_CUTLASS_INCLUDE)
  message(FATAL_ERROR "CUTLASS was not found. Run: pip install --no-deps -r requirements/cutlass.txt")
endif()

target_sources(lightop PRIVATE ${gpu_sources} ${sm80_sources})
target_compile_definitions(lightop PRIVATE LIGHTOP_WITH_CUDA)
target_include_directories(lightop SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(lightop PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Static)
# The target is older than the CUDA language, so it missed a launcher that came from the environment.
set_property(TARGET lightop PROPERTY CUDA_COMPILER_LAUNCHER ${CMAKE_CUDA_COMPILER_LAUNCHER})

# wgmma and setmaxnreg exist in sm_90a alone. For any other architecture these kernels are empty, and never chosen.
list(TRANSFORM archs REPLACE "^90-" "90a-")
string(REGEX REPLACE "^90$" "90a" newest_real ${newest})
list(APPEND archs ${newest_real}-real ${newest}-virtual)
add_library(sm90 OBJECT ${sm90_sources})
set_target_properties(sm90 PROPERTIES CUDA_ARCHITECTURES "${archs}")
target_link_libraries(lightop PRIVATE sm90)

foreach(target lightop sm90)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
  target_include_directories(${target} SYSTEM PRIVATE ${LIGHTOP_CUTLASS_INCLUDE})
endforeach()
