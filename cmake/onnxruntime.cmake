# Looks for ONNX Runtime's own header and library. Only an example and a test need them.

# The last of these roots is where tools/get-onnxruntime.sh puts it.
set(roots ${ONNXRUNTIME_ROOT} $ENV{ONNXRUNTIME_ROOT} "${PROJECT_SOURCE_DIR}/build/onnxruntime")
if(NOT EXISTS "${ONNXRUNTIME_INCLUDE_DIR}")
  unset(ONNXRUNTIME_INCLUDE_DIR CACHE)
  unset(ONNXRUNTIME_LIBRARY CACHE)
endif()
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h HINTS ${roots}
  PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session onnxruntime)
find_library(ONNXRUNTIME_LIBRARY onnxruntime HINTS ${roots} PATH_SUFFIXES lib)
