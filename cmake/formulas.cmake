# Turns the .op files among an op library's sources into C and CUDA.

# The command that runs the formula compiler, and what to wait for before it can.
function(ext_find_formula_compiler_ command prerequisite)
  set(${command} "$<TARGET_FILE:ext_tensor::formula>" PARENT_SCOPE)
  set(${prerequisite} "$<TARGET_FILE:ext_tensor::formula>" PARENT_SCOPE)
  if(NOT CMAKE_CROSSCOMPILING)
    return()
  endif()

  # That program is for the target, so its sources are compiled again for this machine.
  set(program "${CMAKE_BINARY_DIR}/ext_formula_for_host")
  if(NOT TARGET ext_formula_for_host_target)
    find_program(EXT_HOST_C_COMPILER NAMES cc gcc clang NO_CMAKE_FIND_ROOT_PATH REQUIRED
      DOC "A C compiler for the machine that runs a cross build")
    set(here "${CMAKE_CURRENT_FUNCTION_LIST_DIR}") # of an installed package, or of the checkout
    file(GLOB files "${here}/src/formula/*.[ch]" "${here}/../src/formula/*.[ch]")
    set(sources ${files})
    list(FILTER sources INCLUDE REGEX "[.]c$")
    add_custom_command(OUTPUT "${program}"
      COMMAND "${EXT_HOST_C_COMPILER}" -std=gnu11 -O1 ${sources} -lm -o "${program}"
      DEPENDS ${files}
      COMMENT "Building the formula compiler for this machine"
      VERBATIM)
    add_custom_target(ext_formula_for_host_target DEPENDS "${program}")
  endif()
  set(${command} "${program}" PARENT_SCOPE)
  set(${prerequisite} ext_formula_for_host_target PARENT_SCOPE)
endfunction()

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
