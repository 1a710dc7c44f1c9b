# Builds run_package. It is a project of its own because it needs libtorch, which ext_tensor does
# not. docs/serving.md has the commands.
cmake_minimum_required(VERSION 3.25)
project(run_package LANGUAGES CXX)
find_package(Torch REQUIRED)
find_package(ext_tensor REQUIRED)

add_executable(run_package run_package.cpp)
target_link_libraries(run_package PRIVATE torch ext_tensor::ext_tensor ${CMAKE_DL_LIBS})
# Without this, the linker checks libtorch's symbols against the system's NCCL, which may be older
# than the one that libtorch loads at run time.
target_link_options(run_package PRIVATE LINKER:--allow-shlib-undefined)
