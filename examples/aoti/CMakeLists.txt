# A project of its own, as it needs libtorch. docs/serving.md says how to build it.
cmake_minimum_required(VERSION 3.25)
project(run_package LANGUAGES CXX)
find_package(Torch REQUIRED)
find_package(ext_tensor REQUIRED)

add_executable(run_package run_package.cpp)
target_link_libraries(run_package PRIVATE torch ext_tensor::ext_tensor ${CMAKE_DL_LIBS})
# Or the linker holds libtorch to the system's NCCL, which may be older than the one that it will use.
target_link_options(run_package PRIVATE LINKER:--allow-shlib-undefined)
