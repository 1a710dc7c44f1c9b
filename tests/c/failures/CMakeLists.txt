# The tests that make allocations and CUDA calls fail.

# The library again, under its own name so that op libraries bind to it; see injector.h.
set(injectors injector.c)
set(suites
  test_bound_failures.c test_limits.c test_load_failures.c test_op_failures.c test_tensor_failures.c)
if(EXT_CUDA)
  list(APPEND injectors injector_cuda.c)
  list(APPEND suites test_gpu_failures.c)
endif()

add_library(ext_tensor_failing SHARED ${injectors})
set_target_properties(ext_tensor_failing PROPERTIES OUTPUT_NAME ext_tensor SOVERSION 0)
target_link_libraries(ext_tensor_failing PRIVATE ext_objects)
foreach(injector IN LISTS injectors)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${injector})
  file(STRINGS ${injector} wrappers REGEX "^WRAP")
  foreach(wrapper IN LISTS wrappers)
    if(wrapper MATCHES "^WRAP[^,]*, ([A-Za-z_]+),")
      target_link_options(ext_tensor_failing PRIVATE "LINKER:--wrap=${CMAKE_MATCH_1}")
    endif()
  endforeach()
endforeach()

add_executable(ext_tensor_failure_tests attempts.c ${suites})
set_target_properties(ext_tensor_failure_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ..)
target_link_libraries(ext_tensor_failure_tests PRIVATE
  ext_tensor_failing ext_internals ext_test_support)
add_dependencies(ext_tensor_failure_tests test_ops_never_loaded test_ops_pair)
add_suites(failures ext_tensor_failure_tests)

if(EXT_CUDA)
  # The shared runtime, as the static one's own allocations would be wrapped too.
  set_target_properties(ext_tensor_failing PROPERTIES LINKER_LANGUAGE CUDA CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(ext_tensor_failing PUBLIC CUDA::cudart)
endif()
