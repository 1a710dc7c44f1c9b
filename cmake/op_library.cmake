# ext_add_op_library(<name> <source>...) adds the op library <name>, built as ext_tensor.build would
# build it. It is shared if ext_tensor is, and else static. docs/shipping.md is its manual.
#
# Three kinds of source take more than one compilation:
#
#   a .op file                      is first turned into a .c and a .cu file
#   a file that uses EXT_ISA_NAME   is compiled for each instruction set, in targets <name>_<isa>
#   a C or C++ file, with CUDA on   has its EXT_POINTWISE lines extracted into <name>_pointwise.cu
#
# The functions whose names end in an underscore are internal.
cmake_policy(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/build_settings.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/cuda.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/formulas.cmake")

# This is a macro because CMake can't enable a language within a function.
macro(ext_add_op_library name)
  if(NOT CMAKE_C_COMPILER_LOADED)
    enable_language(C)
  endif()
  if(NOT CMAKE_CXX_COMPILER_LOADED AND "${ARGN}" MATCHES "[.](cc|cpp|cxx)(;|$)")
    enable_language(CXX)
  endif()
  ext_enable_cuda()
  ext_add_op_target_("${name}" ${ARGN})
endmacro()

function(ext_add_op_target_ name)
  if(NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$" OR name STREQUAL "ext_tensor")
    message(FATAL_ERROR "An op library's name is an identifier other than ext_tensor, not '${name}'.")
  endif()
  set(sources ${ARGN})
  if(NOT EXT_CUDA)
    list(FILTER sources EXCLUDE REGEX "[.]cu$")
  endif()
  if(NOT sources)
    message(FATAL_ERROR "${name} has no source to build. With EXT_CUDA off, .cu files are left out.")
  endif()

  set(cpu_sources ${sources})
  set(headers ${sources})
  list(FILTER cpu_sources INCLUDE REGEX "[.](c|cc|cpp|cxx)$")
  # A header may be generated. Each target that lists it waits until it has been.
  list(FILTER headers INCLUDE REGEX "[.](h|hpp|inc)$")
  ext_find_per_isa_sources_(per_isa_sources ${cpu_sources})
  set(formulas ${sources})
  list(FILTER formulas INCLUDE REGEX "[.][oO][pP]$")
  list(REMOVE_ITEM sources ${per_isa_sources} ${formulas})

  ext_add_shared_or_static_library_(${name} ${sources})
  ext_set_op_properties_(${name})
  ext_set_op_flags_(${name})
  if(formulas)
    ext_add_formulas_(${name} ${formulas})
  endif()
  if(per_isa_sources)
    ext_add_isa_variants_(${name} ${per_isa_sources} ${headers})
  endif()
  if(EXT_CUDA AND cpu_sources)
    ext_add_pointwise_lines_(${name} ${cpu_sources} ${headers})
  endif()
endfunction()

function(ext_add_shared_or_static_library_ name)
  get_target_property(kind ext_tensor::ext_tensor TYPE)
  if(kind STREQUAL "SHARED_LIBRARY")
    add_library(${name} SHARED ${ARGN})
    return()
  endif()
  add_library(${name} STATIC ${ARGN})
  # A program names an op only in a string, so the linker would drop the op's objects as unused.
  target_link_options(${name} INTERFACE
    "SHELL:-Wl,--whole-archive \"$<TARGET_FILE:${name}>\" -Wl,--no-whole-archive")
  set_property(TARGET ${name} APPEND PROPERTY INTERFACE_LINK_LIBRARIES ext_tensor::ext_tensor)
endfunction()

# Sets `result` to those of the given sources that are to be compiled for each instruction set.
# An edit may change the answer, so editing any of them makes CMake configure again.
function(ext_find_per_isa_sources_ result)
  ext_read_settings_(comment_or_string_pattern per_isa_source_pattern)
  set(found "")
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    get_source_file_property(is_generated "${path}" GENERATED)
    if(EXISTS "${path}" AND NOT is_generated)
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
      file(READ "${path}" text)
      string(REGEX REPLACE "${comment_or_string_pattern}" " " code "${text}")
      if(code MATCHES "${per_isa_source_pattern}")
        list(APPEND found "${source}")
      endif()
    endif()
  endforeach()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# A language standard that the project has chosen for itself is kept.
function(ext_set_op_properties_ target)
  ext_read_settings_(symbol_visibility c_standard cxx_standard cuda_standard)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    C_VISIBILITY_PRESET ${symbol_visibility}
    CXX_VISIBILITY_PRESET ${symbol_visibility}
    CUDA_VISIBILITY_PRESET ${symbol_visibility}
    CUDA_RUNTIME_LIBRARY Static) # so that the library loads where there is no driver
  set(languages C CXX CUDA)
  set(standards ${c_standard} ${cxx_standard} ${cuda_standard})
  foreach(language standard IN ZIP_LISTS languages standards)
    if(NOT CMAKE_${language}_STANDARD)
      set_property(TARGET ${target} PROPERTY ${language}_STANDARD ${standard})
    endif()
  endforeach()
endfunction()

function(ext_set_op_flags_ name)
  ext_read_settings_(cpu_kernel_flags gpu_kernel_flags op_optimization_flags op_warning_flags
    op_c_and_cxx_error_flags op_c_error_flags op_nvcc_flags op_linker_options op_system_libraries)
  set(cpu_flags ${cpu_kernel_flags} ${op_warning_flags})
  list(JOIN cpu_flags "," cpu_flags_for_nvcc)
  list(JOIN op_linker_options "," linker_options)

  target_compile_options(${name} PRIVATE
    "$<$<CONFIG:>:${op_optimization_flags}>"
    "$<$<COMPILE_LANGUAGE:C,CXX>:${cpu_flags};${op_c_and_cxx_error_flags}>"
    "$<$<COMPILE_LANGUAGE:C>:${op_c_error_flags}>"
    "$<$<COMPILE_LANGUAGE:CUDA>:${gpu_kernel_flags};${op_nvcc_flags};-Xcompiler=${cpu_flags_for_nvcc}>")
  target_compile_definitions(${name} PRIVATE
    EXT_LIBRARY="${name}" $<$<BOOL:${EXT_CUDA}>:EXT_WITH_CUDA>)
  target_link_options(${name} PRIVATE "LINKER:${linker_options}")
  # With -ffast-math or -Ofast in the project's flags, the link would add start-up code that makes
  # the whole program flush subnormals to zero. These flags come later, and cancel those.
  target_link_options(${name} PRIVATE -O3 -fno-fast-math -fno-unsafe-math-optimizations)
  # Not by target_link_libraries: CMake allows a target either its plain or its keyword form, and
  # the caller may want either.
  set_property(TARGET ${name} APPEND PROPERTY
    LINK_LIBRARIES ext_tensor::ext_tensor ${op_system_libraries})
endfunction()

# Adds the object library `objects`, which is compiled as the target `name` is. Generator expressions
# copy the options, so that it also gets those that the caller gives `name` later.
function(ext_add_object_library_like_ name objects)
  add_library(${objects} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  ext_set_op_properties_(${objects})
  foreach(property COMPILE_DEFINITIONS COMPILE_FEATURES COMPILE_OPTIONS INCLUDE_DIRECTORIES)
    set_property(TARGET ${objects} PROPERTY ${property} "$<TARGET_PROPERTY:${name},${property}>")
  endforeach()
endfunction()

function(ext_add_isa_variants_ name)
  ext_read_instruction_sets_()
  foreach(isa baseline ${ext_wide_isas})
    ext_add_object_library_like_(${name} ${name}_${isa} ${ARGN})
    target_compile_options(${name}_${isa} PRIVATE ${ext_${isa}_flags})
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${name}_${isa}>)
  endforeach()
endfunction()

# Gives nvcc the EXT_POINTWISE lines of the given sources; build_settings.txt describes the method.
# The listings are made by an object library whose flags stop the compiler after preprocessing. Its
# "objects" are thus text, and CMake makes them again whenever a source or one of its headers changes.
function(ext_add_pointwise_lines_ name)
  ext_read_settings_(pointwise_listing_flags)
  set(listing ${name}_listing)
  ext_add_object_library_like_(${name} ${listing} ${ARGN})
  set_property(TARGET ${listing} PROPERTY EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(${listing} PRIVATE ${pointwise_listing_flags})

  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/extract_pointwise.cmake")
  set(lines "${CMAKE_CURRENT_BINARY_DIR}/${name}_pointwise.cu")
  add_custom_command(OUTPUT "${lines}"
    COMMAND "${CMAKE_COMMAND}" "-Dlistings=$<TARGET_OBJECTS:${listing}>" "-Doutput=${lines}"
            -P "${script}"
    DEPENDS ${listing} "$<TARGET_OBJECTS:${listing}>" "${script}"
            "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/build_settings.txt"
    COMMENT "Extracting the pointwise lines of ${name}"
    VERBATIM)
  target_sources(${name} PRIVATE "${lines}")
endfunction()
