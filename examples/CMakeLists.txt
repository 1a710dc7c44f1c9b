# The C examples. Each checks its own results, so each is a test too.
foreach(name tensor elementwise prelu sequence_pool emb_layernorm embedding_pool)
  add_executable(example_${name} ${name}.c)
  target_link_libraries(example_${name} PRIVATE ext_tensor m)
  add_test(NAME example_${name} COMMAND example_${name})
endforeach()

include(../cmake/onnxruntime.cmake)
# This example needs ONNX Runtime's header and library. It also loads op libraries, which a program
# can't do if ext_tensor is linked statically.
if(EXT_ONNX AND ONNXRUNTIME_INCLUDE_DIR AND ONNXRUNTIME_LIBRARY AND ext_library_kind STREQUAL "SHARED")
  add_executable(example_run_model onnx/run_model.c)
  target_include_directories(example_run_model SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
  target_link_libraries(example_run_model PRIVATE ext_tensor::onnx "${ONNXRUNTIME_LIBRARY}")
endif()
