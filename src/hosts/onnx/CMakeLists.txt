# The adapter for ONNX Runtime, as a library that a session can load.
option(EXT_ONNX "Build the adapter for ONNX Runtime" ON)
if(NOT EXT_ONNX)
  return()
endif()

add_library(ext_tensor_onnx ${ext_library_kind}
  attributes.c infer.c kernel.c node.c register.c scratch.c shapes.c spelling.c values.c)
add_library(ext_tensor::onnx ALIAS ext_tensor_onnx)
set_target_properties(ext_tensor_onnx PROPERTIES EXPORT_NAME onnx INSTALL_RPATH "$ORIGIN")
target_compile_definitions(ext_tensor_onnx PRIVATE _GNU_SOURCE)
target_link_libraries(ext_tensor_onnx PUBLIC ext_tensor PRIVATE $<BUILD_INTERFACE:ext_internals>)
# ONNX Runtime closes it with a session's options, though other sessions may still use its ops.
target_link_options(ext_tensor_onnx PRIVATE "LINKER:--no-undefined,-z,nodelete")
install(TARGETS ext_tensor_onnx EXPORT ext_tensorTargets DESTINATION "${lib}")
