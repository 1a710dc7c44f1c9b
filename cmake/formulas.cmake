# The part of ext_add_op_library that turns .op files into C and CUDA, with the program ext_formula.

# Sets `command` to the formula compiler's path, and `prerequisite` to what must be built before
# it can run.
function(ext_find_formula_compiler_ command prerequisite)
  set(${command} "$<TARGET_FILE:ext_tensor::formula>" PARENT_SCOPE)
  set(${prerequisite} "$<TARGET_FILE:ext_tensor::formula>" PARENT_SCOPE)
  if(NOT CMAKE_CROSSCOMPILING)
    return()
  endif()

  # In a cross build that program can't run here, so its sources are compiled for this machine too.
  set(program "${CMAKE_BINARY_DIR}/ext_formula_for_host")
  if(NOT TARGET ext_formula_for_host_target)
    find_program(EXT_HOST_C_COMPILER NAMES cc gcc clang NO_CMAKE_FIND_ROOT_PATH REQUIRED
      DOC "A C compiler for the machine that runs a cross build")
    # An installed package has the sources below this file's folder, and a checkout beside it.
    set(here "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
    file(GLOB files "${here}/src/formula/*.[ch]" "${here}/../src/formula/*.[ch]")
    set(sources ${files})
    list(FILTER sources INCLUDE REGEX "[.]c$")
    ext_read_settings_(c_standard)
    set(headers "$<TARGET_PROPERTY:ext_tensor::ext_tensor,INTERFACE_INCLUDE_DIRECTORIES>")
    add_custom_command(OUTPUT "${program}"
      COMMAND "${EXT_HOST_C_COMPILER}" -std=gnu${c_standard} -O1 "-I$<JOIN:${headers},;-I>"
              ${sources} -lm -o "${program}"
      COMMAND_EXPAND_LISTS
      DEPENDS ${files}
      COMMENT "Building the formula compiler for this machine"
      VERBATIM)
    add_custom_target(ext_formula_for_host_target DEPENDS "${program}")
  endif()
  set(${command} "${program}" PARENT_SCOPE)
  set(${prerequisite} ext_formula_for_host_target PARENT_SCOPE)
endfunction()

# Compiles each of the given .op files to formulas<N>.h, .c and .cu, and adds those to target `name`.
function(ext_add_formulas_ name)
  ext_find_formula_compiler_(compiler prerequisite)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}_formulas")
  file(MAKE_DIRECTORY "${folder}")
  set(number 0)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    math(EXPR number "${number} + 1")
    set(stem "formulas${number}")
    add_custom_command(OUTPUT "${folder}/${stem}.h" "${folder}/${stem}.c" "${folder}/${stem}.cu"
      COMMAND "${compiler}" "${path}" "${folder}" ${stem}
      DEPENDS "${path}" "${prerequisite}" "${compiler}"
      COMMENT "Compiling the formulas of ${name}"
      VERBATIM)
    target_sources(${name} PRIVATE "${folder}/${stem}.c")
    if(EXT_CUDA)
      target_sources(${name} PRIVATE "${folder}/${stem}.cu")
    endif()
  endforeach()
endfunction()
