# The C tests, which use the Check framework, and the op libraries that they load.
set(CHECK_ROOT "" CACHE PATH "An unpacked Debian tree with Check, to use before the system's")
if(CHECK_ROOT)
  set(check_includes ${CHECK_ROOT}/usr/include)
  set(check_libraries ${CHECK_ROOT}/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE} ${CHECK_ROOT}/usr/lib)
endif()
find_path(CHECK_INCLUDE_DIR check.h HINTS ${check_includes})
find_library(CHECK_LIBRARY NAMES check_pic check NAMES_PER_DIR HINTS ${check_libraries})
# The archive comes first, since an unpacked tree's libsubunit.so may be a link to nothing.
find_library(SUBUNIT_LIBRARY NAMES libsubunit.a subunit NAMES_PER_DIR HINTS ${check_libraries})
if(NOT CHECK_INCLUDE_DIR OR NOT CHECK_LIBRARY)
  message(FATAL_ERROR "The C tests need Check 0.13 or later. Install it (apt-get install check), "
                      "set CHECK_ROOT to a tree with usr/include/check.h, or pass -DEXT_TESTS=OFF.")
endif()

add_library(ext_test_support OBJECT main.c op_cases.c support.c)
target_compile_definitions(ext_test_support PUBLIC _GNU_SOURCE)
target_include_directories(ext_test_support PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_include_directories(ext_test_support SYSTEM PUBLIC ${CHECK_INCLUDE_DIR})
target_link_libraries(ext_test_support PUBLIC ext_dlpack ${CHECK_LIBRARY})
if(SUBUNIT_LIBRARY)
  target_link_libraries(ext_test_support PUBLIC ${SUBUNIT_LIBRARY})
endif()
target_link_libraries(ext_test_support PUBLIC m rt pthread)

# Runs a program's suites for each instruction set, and on the GPU.
function(add_suites name program)
  foreach(isa baseline ${ext_wide_isas})
    add_test(NAME ${name}_cpu_${isa} COMMAND ${program} cpu)
    set_tests_properties(${name}_cpu_${isa} PROPERTIES
      ENVIRONMENT EXT_TENSOR_ISA=${isa} SKIP_RETURN_CODE 77)
  endforeach()
  add_test(NAME ${name}_gpu COMMAND ${program} gpu)
  set_tests_properties(${name}_gpu PROPERTIES
    ENVIRONMENT CK_EXCLUDE_TAGS=test_memory.c SKIP_RETURN_CODE 77)
endfunction()

add_executable(ext_tensor_tests
  test_bound.c
  test_broadcasting.c
  test_cast.c
  test_copies.c
  test_declarations.c
  test_dispatch.c
  test_dlpack.c
  test_elementwise.c
  test_emb_layernorm.c
  test_embedding_pool.c
  test_formulas.c
  test_gradients.c
  test_language.c
  test_loading.c
  test_microscaling.c
  test_op_mistakes.c
  test_prelu.c
  test_sequence_pool.c
  test_sharing.c
  test_small_calls.c
  test_tensor.c
  test_threads.c
)
target_link_libraries(ext_tensor_tests PRIVATE ext_tensor ext_test_support)
if(CMAKE_C_FLAGS MATCHES "-fsanitize=thread")
  target_sources(ext_tensor_tests PRIVATE openmp_order.c)
endif()
add_suites(c ext_tensor_tests)

# Builds <file>.so from a source that the Python tests use too. Further arguments are macros.
function(add_test_library file source name)
  add_library(test_ops_${file} MODULE ../python/libraries/${source})
  set_target_properties(test_ops_${file} PROPERTIES PREFIX "" OUTPUT_NAME ${file})
  target_compile_definitions(test_ops_${file} PRIVATE EXT_LIBRARY="${name}" ${ARGN})
  target_link_libraries(test_ops_${file} PRIVATE ext_tensor m)
  add_dependencies(ext_tensor_tests test_ops_${file})
endfunction()

add_test_library(probes probes.c probes)
add_test_library(shipped shipped.c shipped)
add_test_library(trainable trainable.c trainable)
add_test_library(one variant.c variant)
add_test_library(two variant.c variant ANSWER=2)
add_test_library(other variant.c other ANSWER=3)
add_test_library(pair variant.c pair OP_NAMED_PATH)
add_test_library(never_loaded variant.c never_loaded MISTAKE)
foreach(flaw NO_OPS NEWER_ABI NEWER_SYMBOL MISTAKE BAD_GRADIENT SECOND_LIBRARY)
  add_test_library(${flaw} variant.c variant ANSWER=9 ${flaw})
endforeach()

# In a cross build, this needs the formula compiler for the machine that builds.
ext_add_op_library(formulas formulas.op)
set_target_properties(formulas PROPERTIES PREFIX "")
add_dependencies(ext_tensor_tests formulas)

if(EXT_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_sources(ext_tensor_tests PRIVATE
    gpu_support.c test_graphs.c test_memory.c test_queueing.c test_resident.c test_streams.c)
  target_link_libraries(ext_tensor_tests PRIVATE CUDA::cudart_static)
  # It fills the GPU, so no other test may be running.
  add_test(NAME c_gpu_memory COMMAND ext_tensor_tests gpu)
  set_tests_properties(c_gpu_memory PROPERTIES
    ENVIRONMENT CK_INCLUDE_TAGS=test_memory.c SKIP_RETURN_CODE 77 LABELS alone RUN_SERIAL ON)

  # The library again, under its own name, to stand in for it by way of LD_LIBRARY_PATH.
  add_library(ext_tensor_as_t4 SHARED t4_limits.c)
  set_target_properties(ext_tensor_as_t4 PROPERTIES
    OUTPUT_NAME ext_tensor SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY as_t4 LINKER_LANGUAGE CUDA)
  target_link_libraries(ext_tensor_as_t4 PRIVATE ext_objects CUDA::cudart_static)
  target_link_options(ext_tensor_as_t4 PRIVATE "LINKER:--wrap=cudaDeviceGetAttribute,-z,nodelete"
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/exports.map")
  add_test(NAME c_gpu_as_t4 COMMAND ext_tensor_tests gpu)
  set_tests_properties(c_gpu_as_t4 PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT
    "CK_EXCLUDE_TAGS=test_memory.c;LD_LIBRARY_PATH=$<TARGET_FILE_DIR:ext_tensor_as_t4>:$ENV{LD_LIBRARY_PATH}")
endif()

# Compiling this file is the test.
include(../../cmake/onnxruntime.cmake)
set(compile ${CMAKE_C_COMPILER} -fsyntax-only -I${PROJECT_SOURCE_DIR}/src
  ${CMAKE_CURRENT_SOURCE_DIR}/ort_header.c)
add_test(NAME ort_own_header COMMAND ${compile} -DOWN_DECLARATIONS)
add_test(NAME ort_real_header COMMAND ${compile} -I${ONNXRUNTIME_INCLUDE_DIR})
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  set_tests_properties(ort_real_header PROPERTIES DISABLED ON)
endif()

add_subdirectory(failures)
