# ext_add_op_library(<name> <source>...) adds the library <name>, built as ext_tensor.build would
# build it. It is shared or static as ext_tensor is. docs/shipping.md is its manual.
cmake_policy(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/cuda.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/formulas.cmake")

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

  set(host_sources ${sources})
  set(headers ${sources})
  list(FILTER host_sources INCLUDE REGEX "[.](c|cc|cpp|cxx)$")
  list(FILTER headers INCLUDE REGEX "[.](h|hpp|inc)$") # which may have to be generated first
  ext_find_per_isa_(per_isa ${host_sources})
  set(formulas ${sources})
  list(FILTER formulas INCLUDE REGEX "[.][oO][pP]$")
  list(REMOVE_ITEM sources ${per_isa} ${formulas})

  ext_add_library_like_ours_(${name} ${sources})
  ext_set_op_properties_(${name})
  ext_set_op_flags_(${name})
  if(formulas)
    ext_add_formulas_(${name} ${formulas})
  endif()
  if(per_isa)
    ext_add_isa_variants_(${name} ${per_isa} ${headers})
  endif()
  if(EXT_CUDA AND host_sources)
    ext_add_pointwise_lines_(${name} ${host_sources} ${headers})
  endif()
endfunction()

function(ext_add_library_like_ours_ name)
  get_target_property(kind ext_tensor::ext_tensor TYPE)
  if(kind STREQUAL "SHARED_LIBRARY")
    add_library(${name} SHARED ${ARGN})
    return()
  endif()
  add_library(${name} STATIC ${ARGN})
  # A program names an op only in a string, so the linker would find no use for its files.
  target_link_options(${name} INTERFACE
    "SHELL:-Wl,--whole-archive \"$<TARGET_FILE:${name}>\" -Wl,--no-whole-archive")
  set_property(TARGET ${name} APPEND PROPERTY INTERFACE_LINK_LIBRARIES ext_tensor::ext_tensor)
endfunction()

function(ext_find_per_isa_ result)
  set(block_comment [[/\*[^*]*\*+([^/*][^*]*\*+)*/]])
  set(literal "\"[^\"\\\n]*(\\\\.[^\"\\\n]*)*\"|'\\\\?\"'")
  set(found "")
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    get_source_file_property(is_generated "${path}" GENERATED)
    if(EXISTS "${path}" AND NOT is_generated)
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
      file(READ "${path}" text)
      string(REGEX REPLACE "${block_comment}|//[^\n]*|${literal}" " " code "${text}")
      if(code MATCHES "EXT_ISA_NAME")
        list(APPEND found "${source}")
      endif()
    endif()
  endforeach()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

function(ext_set_op_properties_ target)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    C_VISIBILITY_PRESET hidden
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    CUDA_RUNTIME_LIBRARY Static) # so that the library loads where there is no driver
  set(languages C CXX CUDA)
  set(standards 11 17 17)
  foreach(language standard IN ZIP_LISTS languages standards)
    if(NOT CMAKE_${language}_STANDARD)
      set_property(TARGET ${target} PROPERTY ${language}_STANDARD ${standard})
    endif()
  endforeach()
endfunction()

function(ext_set_op_flags_ name)
  include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/flags.cmake")
  list(APPEND ext_host_flags -Wall)
  list(APPEND ext_cuda_flags --split-compile=0) # optimises a file's kernels on all cores
  list(JOIN ext_host_flags "," through_nvcc)
  # Each of these would otherwise be a warning now, and a crash later.
  set(c_errors implicit-function-declaration incompatible-pointer-types int-conversion)
  list(TRANSFORM c_errors PREPEND -Werror=)

  target_compile_options(${name} PRIVATE
    "$<$<CONFIG:>:-O3>"
    "$<$<COMPILE_LANGUAGE:C,CXX>:${ext_host_flags};-Werror=return-type>"
    "$<$<COMPILE_LANGUAGE:C>:${c_errors}>"
    "$<$<COMPILE_LANGUAGE:CUDA>:${ext_cuda_flags};-Xcompiler=${through_nvcc}>")
  target_compile_definitions(${name} PRIVATE
    EXT_LIBRARY="${name}" $<$<BOOL:${EXT_CUDA}>:EXT_WITH_CUDA>)
  target_link_options(${name} PRIVATE "LINKER:--no-undefined,--exclude-libs,ALL,--as-needed")
  # With -ffast-math or -Ofast in the project's flags, the link would add code that makes a whole
  # program flush subnormals. These come later, and undo that.
  target_link_options(${name} PRIVATE -O3 -fno-fast-math -fno-unsafe-math-optimizations)
  # As a property, which leaves the caller both forms of target_link_libraries.
  set_property(TARGET ${name} APPEND PROPERTY LINK_LIBRARIES ext_tensor::ext_tensor -lm)
endfunction()

# An object library that is compiled as `name` is, with what the caller gives `name` later too.
function(ext_add_helper_ name helper)
  add_library(${helper} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  ext_set_op_properties_(${helper})
  foreach(property COMPILE_DEFINITIONS COMPILE_FEATURES COMPILE_OPTIONS INCLUDE_DIRECTORIES)
    set_property(TARGET ${helper} PROPERTY ${property} "$<TARGET_PROPERTY:${name},${property}>")
  endforeach()
endfunction()

function(ext_add_isa_variants_ name)
  include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/flags.cmake")
  foreach(isa baseline ${ext_wide_isas})
    ext_add_helper_(${name} ${name}_${isa} ${ARGN})
    target_compile_options(${name}_${isa} PRIVATE ${ext_${isa}_flags})
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${name}_${isa}>)
  endforeach()
endfunction()

# The listing's "objects" are the preprocessor's text, so CMake itself tracks their headers.
function(ext_add_pointwise_lines_ name)
  set(listing ${name}_listing)
  ext_add_helper_(${name} ${listing} ${ARGN})
  set_property(TARGET ${listing} PROPERTY EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(${listing} PRIVATE -E -P -w -DEXT_LIST_POINTWISE)

  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/extract_pointwise.cmake")
  set(lines "${CMAKE_CURRENT_BINARY_DIR}/${name}_pointwise.cu")
  add_custom_command(OUTPUT "${lines}"
    COMMAND "${CMAKE_COMMAND}" "-Dlistings=$<TARGET_OBJECTS:${listing}>" "-Doutput=${lines}"
            -P "${script}"
    DEPENDS ${listing} "$<TARGET_OBJECTS:${listing}>" "${script}"
    COMMENT "Extracting the pointwise lines of ${name}"
    VERBATIM)
  target_sources(${name} PRIVATE "${lines}")
endfunction()
