# Builds the op library of this package.
cmake_minimum_required(VERSION 3.25)
project(my_ops LANGUAGES C)

# Asks Python where ext_tensor is. In an isolated pip build that fails, as it can't be imported
# there. CMake then finds it in site-packages, which scikit-build-core adds to the search path.
find_package(Python QUIET COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -m ext_tensor info --cmake-dir
  OUTPUT_VARIABLE ext_tensor_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(ext_tensor 0.1 CONFIG)
if(NOT ext_tensor_FOUND)
  message(FATAL_ERROR
    "ext_tensor was not found. Install it into this environment first, or say where it is:\n"
    "  export ext_tensor_DIR=\"$(ext-tensor info --cmake-dir)\"")
endif()

# List every source here. An op that can't be written as a formula goes in .c, .cpp and .cu files.
ext_add_op_library(my_ops src/ops.op)
install(TARGETS my_ops LIBRARY DESTINATION my_ops)
