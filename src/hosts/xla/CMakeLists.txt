# XLA's handler, built where jaxlib's header is found. It links to nothing of XLA's.

# A header that an isolated pip build found is gone by the next build.
if(XLA_INCLUDE_DIR AND NOT EXISTS "${XLA_INCLUDE_DIR}")
  unset(XLA_INCLUDE_DIR CACHE)
endif()
find_package(Python COMPONENTS Interpreter QUIET)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE package_folders)
find_path(XLA_INCLUDE_DIR xla/ffi/api/c_api.h HINTS ${package_folders} PATH_SUFFIXES jaxlib/include)
if(NOT XLA_INCLUDE_DIR)
  message(STATUS "Building without JAX, as jaxlib is not installed")
  return()
endif()

add_library(ext_tensor_xla MODULE arguments.c handler.c libraries.c)
set_target_properties(ext_tensor_xla PROPERTIES INSTALL_RPATH "$ORIGIN")
target_include_directories(ext_tensor_xla SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(ext_tensor_xla PRIVATE ext_tensor ext_internals m)
install(TARGETS ext_tensor_xla LIBRARY DESTINATION ext_tensor/lib)
