cmake_minimum_required(VERSION 3.24)
project(lightop LANGUAGES CXX)

set(LIGHTOP_CUDA_ARCHS "" CACHE STRING "CUDA architectures, such as 80,90. Empty builds the CPU kernels alone.")
set(LIGHTOP_HIP_ARCHS "" CACHE STRING "HIP architectures, such as gfx906, to build for instead.")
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

file(GLOB host_sources CONFIGURE_DEPENDS */*.cpp)
list(FILTER host_sources EXCLUDE REGEX "_cpu\\.cpp$")
add_library(lightop SHARED ${host_sources} ${PROJECT_BINARY_DIR}/generated/ops.cpp)
set_source_files_properties(runtime/api.cpp PROPERTIES COMPILE_DEFINITIONS "LIGHTOP_VERSION=${version}")
# Export lightop.h alone, and keep the static CUDA runtime apart from a framework's own.
target_link_options(lightop PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
target_link_options(lightop PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set(cuda_archs_definition LIGHTOP_CUDA_ARCHS="${LIGHTOP_CUDA_ARCHS}${LIGHTOP_HIP_ARCHS}")
set_property(SOURCE runtime/api.cpp gpu/device.cu APPEND PROPERTY COMPILE_DEFINITIONS ${cuda_archs_definition})

# Narrowest first: of an inline function that several builds share, the linker keeps the first copy.
set(isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
endif()
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
file(GLOB cpu_sources CONFIGURE_DEPENDS */*_cpu.cpp)
foreach(isa IN LISTS isas)
  add_library(${isa} OBJECT ${cpu_sources})
  target_compile_definitions(${isa} PRIVATE LIGHTOP_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${${isa}_flags} -fno-math-errno)
  target_link_libraries(lightop PRIVATE ${isa})
endforeach()

if(LIGHTOP_HIP_ARCHS)
  include(cmake/hip.cmake)
endif()

if(LIGHTOP_CUDA_ARCHS)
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
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    message(FATAL_ERROR "lightop needs CUDA 12 or newer, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}")
  endif()
  file(GLOB cuda_sources CONFIGURE_DEPENDS */*.cu)
  target_sources(lightop PRIVATE ${cuda_sources})
  target_compile_definitions(lightop PRIVATE LIGHTOP_WITH_CUDA)
  set(cuda_flags "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
  target_compile_options(lightop PRIVATE "${cuda_flags}")
  target_include_directories(lightop SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  set_target_properties(lightop PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Static)
  # The target is older than the CUDA language, so it missed a launcher that came from the environment.
  set_property(TARGET lightop PROPERTY CUDA_COMPILER_LAUNCHER ${CMAKE_CUDA_COMPILER_LAUNCHER})

  # Kernels in a subfolder of their family are built on CUTLASS, and get Hopper's own instructions.
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';')"
                  OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_path(LIGHTOP_CUTLASS_INCLUDE cute/tensor.hpp HINTS ${python_path} PATH_SUFFIXES cutlass_library/source/include)
  if(NOT LIGHTOP_CUTLASS_INCLUDE)
    message(FATAL_ERROR "CUTLASS was not found. Run: pip install --no-deps -r requirements/cutlass.txt")
  endif()
  list(TRANSFORM archs REPLACE "^90-" "90a-")
  string(REGEX REPLACE "^90$" "90a" newest_real ${newest})
  list(APPEND archs ${newest_real}-real ${newest}-virtual)
  file(GLOB cutlass_sources CONFIGURE_DEPENDS */*/*.cu)
  add_library(tensor_cores OBJECT ${cutlass_sources})
  target_compile_options(tensor_cores PRIVATE "${cuda_flags}")
  target_include_directories(tensor_cores SYSTEM PRIVATE ${LIGHTOP_CUTLASS_INCLUDE})
  set_target_properties(tensor_cores PROPERTIES CUDA_ARCHITECTURES "${archs}")
  target_link_libraries(lightop PRIVATE tensor_cores)
endif()

include(cmake/install.cmake)
