# What find_package(ext_tensor) gives: the target ext_tensor::ext_tensor, and ext_add_op_library.
include("${CMAKE_CURRENT_LIST_DIR}/ext_tensorTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/op_library.cmake")
