# The adapter needs only ONNX Runtime's header: it is handed that library's functions when it loads.
set(EXT_ONNX AUTO CACHE STRING "Build the adapter for ONNX Runtime: ON, OFF, or AUTO if it is found")
if(NOT EXT_ONNX)
  return()
endif()

# The last is where tools/get-onnxruntime.sh puts it.
set(roots ${ONNXRUNTIME_ROOT} $ENV{ONNXRUNTIME_ROOT} "${PROJECT_SOURCE_DIR}/build/onnxruntime")
if(NOT EXISTS "${ONNXRUNTIME_INCLUDE_DIR}")
  unset(ONNXRUNTIME_INCLUDE_DIR CACHE)
  unset(ONNXRUNTIME_LIBRARY CACHE)
endif()
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h HINTS ${roots}
  PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session onnxruntime)
find_library(ONNXRUNTIME_LIBRARY onnxruntime HINTS ${roots} PATH_SUFFIXES lib) # for the example
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  set(severity FATAL_ERROR)
  if(EXT_ONNX STREQUAL "AUTO")
    set(severity STATUS)
  endif()
  message(${severity} "The adapter for ONNX Runtime needs onnxruntime_c_api.h, which was not found. "
                      "Run tools/get-onnxruntime.sh, or set ONNXRUNTIME_ROOT.")
  return()
endif()

add_library(ext_tensor_onnx SHARED
  attributes.c infer.c kernel.c node.c register.c shapes.c spelling.c values.c)
add_library(ext_tensor::onnx ALIAS ext_tensor_onnx)
set_target_properties(ext_tensor_onnx PROPERTIES EXPORT_NAME onnx INSTALL_RPATH "$ORIGIN")
target_compile_definitions(ext_tensor_onnx PRIVATE _GNU_SOURCE)
target_include_directories(ext_tensor_onnx SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(ext_tensor_onnx PUBLIC ext_tensor PRIVATE ext_internals)
# ONNX Runtime closes it with a session's options, though other sessions may still use its ops.
target_link_options(ext_tensor_onnx PRIVATE "LINKER:--no-undefined,-z,nodelete")
install(TARGETS ext_tensor_onnx EXPORT ext_tensorTargets LIBRARY DESTINATION "${lib}")
