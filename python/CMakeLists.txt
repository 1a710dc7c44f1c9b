# Builds ext_tensor._core, the C part of the Python package. extension/extension.h describes it.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Built against the stable ABI, so one binary serves Python 3.10 and later.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS extension/*.c)
add_library(_core MODULE ${sources})
set_target_properties(_core PROPERTIES PREFIX "" SUFFIX ".abi3.so" INSTALL_RPATH "$ORIGIN/lib")
target_include_directories(_core PRIVATE extension)
target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
target_link_libraries(_core PRIVATE ext_tensor ext_internals Python::Module ${CMAKE_DL_LIBS})

install(TARGETS _core LIBRARY DESTINATION ext_tensor)
