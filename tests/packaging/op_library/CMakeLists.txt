# A user's project, which the packaging tests build against the installed package.
cmake_minimum_required(VERSION 3.25)
project(probe LANGUAGES C)
find_package(ext_tensor 0.1 REQUIRED)

ext_add_op_library(probe ops.c which_cpu.c which_gpu.cu halve.cpp)

# Both come after the call, and one through another target, yet must reach every compiler.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE settings)
target_link_libraries(probe PRIVATE settings)
target_compile_definitions(probe PRIVATE SCALE=3)

add_executable(call_op call_op.c)
target_link_libraries(call_op PRIVATE ext_tensor::ext_tensor)
