# Builds the library and its adapters, and optionally the Python extension, the examples and the C
# tests. CMakePresets.json has the usual configurations: try `cmake --list-presets`.
cmake_minimum_required(VERSION 3.25)

# The version is stated once, in the main header.
file(STRINGS include/ext_tensor.h version_line REGEX "define EXT_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(ext_tensor VERSION ${version} LANGUAGES C)

option(EXT_PYTHON "Build the Python extension" OFF)
option(EXT_EXAMPLES "Build the C examples" ${PROJECT_IS_TOP_LEVEL})
option(EXT_TESTS "Build the C tests, which need Check" OFF)
option(EXT_FUZZ "Build the fuzzers, which need Clang" OFF)

include(cmake/op_library.cmake) # which also defines ext_read_settings_ and ext_enable_cuda
ext_read_settings_(c_standard cuda_standard symbol_visibility)
ext_read_instruction_sets_()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD ${c_standard})
set(CMAKE_C_VISIBILITY_PRESET ${symbol_visibility})
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow>")

# Shared by default, and always for Python, since only a shared runtime can load op libraries.
set(ext_library_kind SHARED)
if(DEFINED BUILD_SHARED_LIBS AND NOT BUILD_SHARED_LIBS AND NOT EXT_PYTHON)
  set(ext_library_kind STATIC)
endif()

include(cmake/dlpack.cmake)
ext_enable_cuda()
if(EXT_CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
  set(CMAKE_CUDA_STANDARD ${cuda_standard})
  set(CMAKE_CUDA_VISIBILITY_PRESET ${symbol_visibility})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # so that the library loads where there is no driver
endif()
add_subdirectory(src)
include(cmake/install.cmake)
add_subdirectory(src/hosts/onnx)

if(EXT_PYTHON)
  add_subdirectory(python)
  add_subdirectory(src/hosts/xla)
endif()
enable_testing()
if(EXT_EXAMPLES)
  add_subdirectory(examples)
endif()
if(EXT_TESTS)
  add_subdirectory(tests/c)
endif()
if(EXT_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
