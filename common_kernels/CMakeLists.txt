cmake_minimum_required(VERSION 3.24)
project(lightop LANGUAGES CXX)

set(LIGHTOP_CUDA_ARCHS "" CACHE STRING "CUDA architectures, such as 80,90. Empty builds the CPU kernels alone.")
set(LIGHTOP_HIP_ARCHS "" CACHE STRING "HIP architectures, such as gfx906, to build for instead.")
set(LIGHTOP_CPU_ISAS "" CACHE STRING "CPU instruction sets, of baseline,avx2,avx512. Empty builds all that apply.")
option(LIGHTOP_WERROR "Treat compiler warnings as errors" OFF)

set(arch_pattern "([89]|[1-9][0-9])[0-9]")
if(NOT LIGHTOP_CUDA_ARCHS MATCHES "^(${arch_pattern}(,${arch_pattern})*)?$")
  message(FATAL_ERROR "LIGHTOP_CUDA_ARCHS must list architectures from 80 up, such as 80,90; "
                      "got '${LIGHTOP_CUDA_ARCHS}'")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${LIGHTOP_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(. include ${PROJECT_BINARY_DIR})

# The op table and the kernels' argument structs come from the Python declarations. They are written
# while configuring, which a change to a declaration triggers again.
set(python_root ${PROJECT_SOURCE_DIR}/../python)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
file(GLOB_RECURSE declarations CONFIGURE_DEPENDS
     ${python_root}/lightop/_ops/*.py ${python_root}/lightop/_core/*.py ${python_root}/lightop/_builder/codegen/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${declarations} ${python_root}/lightop/_version.py)
execute_process(COMMAND ${Python_EXECUTABLE} -B -m lightop._builder.codegen.core ${PROJECT_BINARY_DIR}/generated
                WORKING_DIRECTORY ${python_root} COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS ${python_root}/lightop/_version.py version REGEX "^__version__")
string(REGEX MATCH "\".*\"" version "${version}")

include(cmake/sources.cmake)
add_library(lightop SHARED ${host_sources} ${PROJECT_BINARY_DIR}/generated/ops.cpp)
set_source_files_properties(runtime/api.cpp PROPERTIES COMPILE_DEFINITIONS "LIGHTOP_VERSION=${version}")
# Export lightop.h alone, and keep the static CUDA runtime apart from a framework's own.
target_link_options(lightop PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
target_link_options(lightop PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set(cuda_archs_definition LIGHTOP_CUDA_ARCHS="${LIGHTOP_CUDA_ARCHS}${LIGHTOP_HIP_ARCHS}")
set_property(SOURCE runtime/api.cpp gpu/device.cu APPEND PROPERTY COMPILE_DEFINITIONS ${cuda_archs_definition})

include(cmake/cpu.cmake)
if(LIGHTOP_HIP_ARCHS)
  include(cmake/hip.cmake)
endif()
if(LIGHTOP_CUDA_ARCHS)
  include(cmake/cuda.cmake)
endif()
include(cmake/install.cmake)
