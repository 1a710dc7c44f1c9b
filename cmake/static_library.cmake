# Fills libext_tensor.a with a single object file, into which all of ours are first linked. That has
# two reasons:
#
# - A linker takes from an archive only the objects that something refers to. Nothing refers to the
#   built-in ops, as they register themselves, so as separate objects they would be left out.
# - Within one object, every name that the shared library hides can be made local, and so can't clash
#   with a name in the program.

set_source_files_properties(library/load.c PROPERTIES COMPILE_DEFINITIONS EXT_STATIC)
get_target_property(objects ext_objects INTERFACE_SOURCES)
list(TRANSFORM OpenMP_C_LIB_NAMES PREPEND -l OUTPUT_VARIABLE ext_static_libraries)
list(APPEND ext_static_libraries -lm -ldl)
set(cuda_runtime "")
if(EXT_CUDA)
  set(cuda_runtime "$<TARGET_FILE:CUDA::cudart_static>") # so that a program needs no toolkit
  list(APPEND ext_static_libraries -lstdc++ -lrt)
endif()

set(combined_object "${CMAKE_CURRENT_BINARY_DIR}/ext_tensor.o")
add_custom_command(OUTPUT "${combined_object}"
  COMMAND "${CMAKE_LINKER}" --relocatable --force-group-allocation -o "${combined_object}"
          ${objects} ${cuda_runtime}
  COMMAND "${CMAKE_OBJCOPY}" --localize-hidden --wildcard --keep-global-symbol=ext_*
          "${combined_object}"
  DEPENDS ${objects}
  COMMENT "Linking the object of the static library"
  COMMAND_EXPAND_LISTS VERBATIM)
target_sources(ext_tensor PRIVATE "${combined_object}")
set_target_properties(ext_tensor PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(ext_tensor INTERFACE ${ext_static_libraries})
set(ext_static_libraries "${ext_static_libraries}" PARENT_SCOPE) # for pkg-config
