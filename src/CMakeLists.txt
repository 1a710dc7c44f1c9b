# Builds libext_tensor from two parts: the runtime, which is defined here, and the built-in ops, in
# ops/. Sources are found by folder, so a new file needs no edit here.
find_package(OpenMP REQUIRED COMPONENTS C)

ext_read_settings_(cpu_kernel_flags gpu_kernel_flags)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C>:${cpu_kernel_flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${gpu_kernel_flags}>")
add_compile_definitions(_GNU_SOURCE EXT_LIBRARY="ext_tensor" $<$<BOOL:${EXT_CUDA}>:EXT_WITH_CUDA>)
include_directories(../include)

add_library(ext_tensor ${ext_library_kind})
add_library(ext_tensor::ext_tensor ALIAS ext_tensor)
target_include_directories(ext_tensor INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
if(ext_library_kind STREQUAL "SHARED")
  set_target_properties(ext_tensor PROPERTIES
    SOVERSION 0 LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
  target_link_libraries(ext_tensor PRIVATE OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})
  # exports.map lists what is exported. -Bsymbolic-functions binds the library's calls of its own
  # functions at link time, and `nodelete` keeps it loaded even after a dlclose.
  target_link_options(ext_tensor PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map"
    "LINKER:-Bsymbolic-functions,--no-undefined,-z,nodelete")
endif()

# All the library's code, for the static library and for tests that link it in another way.
add_library(ext_objects INTERFACE)
target_link_libraries(ext_objects INTERFACE ext_internals OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})
target_include_directories(ext_objects INTERFACE ../include)

# ext_add_part(<name> FOLDERS <folder>... [USES <target>...]) adds the sources in those folders to
# ext_tensor, as the object library <name>. They see the public headers, and those of the targets in
# USES. A file's name says how it is built:
#
#   *_cpu.c   once for each instruction set (see ext_tensor/isa.h)
#   *.cu      only in a build with CUDA
#   *.c       once
function(ext_add_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "FOLDERS;USES")
  list(TRANSFORM part_FOLDERS APPEND /*.c OUTPUT_VARIABLE patterns)
  if(EXT_CUDA)
    list(TRANSFORM part_FOLDERS APPEND /*.cu)
    list(APPEND patterns ${part_FOLDERS})
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  set(per_isa_sources ${sources})
  list(FILTER per_isa_sources INCLUDE REGEX "_cpu[.]c$")

  add_library(${name} OBJECT ${sources})
  set(targets ${name})
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:C>:${ext_baseline_flags}>")
  # Ubuntu's GCC defines _FORTIFY_SOURCE, which would turn each memcpy of an element or a vector
  # into a call of a checking function. The second spelling overrides distributions whose CFLAGS
  # define it through -Wp.
  set_source_files_properties(${per_isa_sources} PROPERTIES
    COMPILE_OPTIONS "-U_FORTIFY_SOURCE;-Wp,-U_FORTIFY_SOURCE")
  foreach(isa IN LISTS ext_wide_isas)
    add_library(${name}_${isa} OBJECT ${per_isa_sources})
    target_compile_options(${name}_${isa} PRIVATE ${ext_${isa}_flags})
    list(APPEND targets ${name}_${isa})
  endforeach()
  foreach(target IN LISTS targets)
    target_link_libraries(${target} PRIVATE ${part_USES})
  endforeach()
  if(ext_library_kind STREQUAL "SHARED")
    target_link_libraries(ext_tensor PRIVATE ${targets})
  endif()
  add_dependencies(ext_tensor ${targets})
  list(TRANSFORM targets REPLACE ".+" "$<TARGET_OBJECTS:\\0>")
  target_sources(ext_objects INTERFACE ${targets})
endfunction()

# Gives a target the private headers: those under src/, and DLPack's.
add_library(ext_internals INTERFACE)
target_include_directories(ext_internals INTERFACE .)
target_link_libraries(ext_internals INTERFACE ext_dlpack)

# Without CUDA, cuda/absent/ stands in for the calls to CUDA's runtime.
if(EXT_CUDA)
  set(gpu_folders cuda cuda/runtime)
else()
  set(gpu_folders cuda cuda/absent)
endif()
ext_add_part(ext_runtime
  FOLDERS base ${gpu_folders} loop tensor cast declaration library dispatch rows bound hosts/libtorch
  USES ext_internals OpenMP::OpenMP_C)
# With -Bsymbolic-functions no other library can replace an exported function for our own calls, so
# the compiler may inline those.
target_compile_options(ext_runtime PRIVATE "$<$<COMPILE_LANGUAGE:C>:-fno-semantic-interposition>")
if(EXT_CUDA)
  target_link_libraries(ext_runtime PRIVATE CUDA::cudart_static)
endif()

add_subdirectory(formula)
add_subdirectory(ops)
if(ext_library_kind STREQUAL "STATIC")
  include(../cmake/static_library.cmake)
endif()
