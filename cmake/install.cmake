# Installs the headers, the library, the CMake package and the pkg-config file. All their paths are
# relative, so that the tree can be moved, as a wheel's always is.
include(CMakePackageConfigHelpers)

# `lib` and `include` are the folders to install into. The adapters' CMakeLists.txt may use them too.
if(EXT_PYTHON)
  set(lib ext_tensor/lib)
  set(include ext_tensor/include)
  # A wheel can't hold a symbolic link, so the name that -lext_tensor looks for is a linker script.
  set(namelink NAMELINK_SKIP)
  file(WRITE "${PROJECT_BINARY_DIR}/package/libext_tensor.so" "INPUT(libext_tensor.so.0)\n")
  install(FILES "${PROJECT_BINARY_DIR}/package/libext_tensor.so" DESTINATION ${lib})
else()
  include(GNUInstallDirs)
  set(lib "${CMAKE_INSTALL_LIBDIR}")
  set(include "${CMAKE_INSTALL_INCLUDEDIR}")
  set(namelink "")
endif()

install(DIRECTORY include/ DESTINATION "${include}")
install(TARGETS ext_tensor EXPORT ext_tensorTargets
  LIBRARY DESTINATION "${lib}" ${namelink}
  ARCHIVE DESTINATION "${lib}"
  INCLUDES DESTINATION "${include}")

# The formula compiler, and its sources, which a cross build compiles for the machine that it runs on.
install(TARGETS ext_formula EXPORT ext_tensorTargets RUNTIME DESTINATION "${lib}/ext_tensor")
install(DIRECTORY src/formula DESTINATION "${lib}/cmake/ext_tensor/src" FILES_MATCHING PATTERN "*.[ch]")
install(FILES src/base/python_names.h DESTINATION "${lib}/cmake/ext_tensor/src/base")

# The CMake package. ext_tensor.build reads build_settings.txt from here too.
install(EXPORT ext_tensorTargets NAMESPACE ext_tensor:: DESTINATION "${lib}/cmake/ext_tensor")
write_basic_package_version_file(package/ext_tensorConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES
  cmake/build_settings.cmake cmake/build_settings.txt cmake/cuda.cmake cmake/ext_tensorConfig.cmake
  cmake/extract_pointwise.cmake cmake/formulas.cmake cmake/op_library.cmake
  "${PROJECT_BINARY_DIR}/package/ext_tensorConfigVersion.cmake"
  DESTINATION "${lib}/cmake/ext_tensor")

# The pkg-config file. `op_cflags` is for compiling an op library by hand.
cmake_path(ABSOLUTE_PATH lib BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" OUTPUT_VARIABLE full_lib)
cmake_path(ABSOLUTE_PATH include BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" OUTPUT_VARIABLE full_include)
cmake_path(RELATIVE_PATH full_include BASE_DIRECTORY "${full_lib}" OUTPUT_VARIABLE include_from_lib)
ext_read_settings_(
  op_optimization_flags op_position_independent_flags symbol_visibility cpu_kernel_flags)
string(JOIN " " op_cflags ${op_optimization_flags} ${op_position_independent_flags}
  -fvisibility=${symbol_visibility} ${cpu_kernel_flags})
string(JOIN " " libs -lext_tensor ${ext_static_libraries})
configure_file(cmake/ext_tensor.pc.in package/ext_tensor.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/package/ext_tensor.pc" DESTINATION "${lib}/pkgconfig")
