# Reads build_settings.txt, which holds the flags and patterns that ext_tensor.build uses too.

# Sets a variable for each of the named settings, in the caller's scope. For example,
# ext_read_settings_(op_warning_flags) sets `op_warning_flags` to the list of that setting's words.
function(ext_read_settings_)
  set(file "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/build_settings.txt")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  foreach(name IN LISTS ARGN)
    set(start "${name} [+]?= ")
    file(STRINGS "${file}" lines REGEX "^${start}")
    if(lines STREQUAL "")
      message(FATAL_ERROR "${file} has no setting ${name}.")
    endif()
    string(REGEX REPLACE "${start}" "" value "${lines}")
    if(name MATCHES "_pattern$") # CMake's regular expressions lack these two escapes
      string(REPLACE "\\n" "\n" value "${value}")
      string(REPLACE "\\t" "\t" value "${value}")
    else()
      string(REGEX REPLACE " +" ";" value "${value}")
    endif()
    set(${name} "${value}" PARENT_SCOPE)
  endforeach()
endfunction()

# For the processor that is built for, sets `ext_wide_isas` to its instruction sets beyond the
# baseline, and `ext_<isa>_flags` to the flags of each, such as ext_baseline_flags or ext_avx2_flags.
function(ext_read_instruction_sets_)
  set(ext_wide_isas "" PARENT_SCOPE)
  set(ext_baseline_flags "" PARENT_SCOPE)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    ext_read_settings_(x86_isas)
    foreach(isa IN LISTS x86_isas)
      ext_read_settings_(x86_${isa}_flags)
      set(ext_${isa}_flags "${x86_${isa}_flags}" PARENT_SCOPE)
    endforeach()
    list(REMOVE_ITEM x86_isas baseline)
    set(ext_wide_isas "${x86_isas}" PARENT_SCOPE)
  endif()
endfunction()
