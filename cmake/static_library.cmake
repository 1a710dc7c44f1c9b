# Fills the static library with a single object, which is linked from all of ours. So a program that
# uses any function also gets the built-in ops, which nothing refers to as they register themselves.
# And every name that the shared library hides can be made local, and can't clash with the program's.

set_source_files_properties(dispatch/load.c PROPERTIES COMPILE_DEFINITIONS EXT_STATIC)
get_target_property(objects ext_objects INTERFACE_SOURCES)
list(TRANSFORM OpenMP_C_LIB_NAMES PREPEND -l OUTPUT_VARIABLE ext_static_libraries)
list(APPEND ext_static_libraries -lm -ldl)
set(cuda_runtime "")
if(EXT_CUDA)
  set(cuda_runtime "$<TARGET_FILE:CUDA::cudart_static>") # so that a program needs no toolkit
  list(APPEND ext_static_libraries -lstdc++ -lrt)
endif()

set(whole "${CMAKE_CURRENT_BINARY_DIR}/ext_tensor.o")
add_custom_command(OUTPUT "${whole}"
  COMMAND "${CMAKE_LINKER}" --relocatable --force-group-allocation -o "${whole}" ${objects} ${cuda_runtime}
  COMMAND "${CMAKE_OBJCOPY}" --localize-hidden --wildcard --keep-global-symbol=ext_* "${whole}"
  DEPENDS ${objects}
  COMMENT "Linking the object of the static library"
  COMMAND_EXPAND_LISTS VERBATIM)
target_sources(ext_tensor PRIVATE "${whole}")
set_target_properties(ext_tensor PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(ext_tensor INTERFACE ${ext_static_libraries})
set(ext_static_libraries "${ext_static_libraries}" PARENT_SCOPE) # for pkg-config
