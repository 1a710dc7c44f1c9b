find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Built against the stable ABI, so one binary serves Python 3.10 and later.
add_library(_core MODULE
  extension/adapter.c extension/arguments.c extension/bound.c extension/capsule.c
  extension/infer.c extension/library.c extension/module.c extension/op.c extension/operand.c
  extension/output.c extension/record.c extension/route.c extension/stream.c extension/tensor.c
  extension/torch.c extension/torch_native.c extension/value.c extension/watch.c)
set_target_properties(_core PROPERTIES PREFIX "" SUFFIX ".abi3.so" INSTALL_RPATH "$ORIGIN/lib")
target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
target_link_libraries(_core PRIVATE ext_tensor ext_internals Python::Module ${CMAKE_DL_LIBS})

install(TARGETS _core LIBRARY DESTINATION ext_tensor)
