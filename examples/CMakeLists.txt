# Builds layernorm.c against an installed lightop: cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.24)
project(lightop_examples LANGUAGES C)

find_package(lightop 0.1 REQUIRED)
add_executable(layernorm layernorm.c)
target_link_libraries(layernorm PRIVATE lightop::lightop)
