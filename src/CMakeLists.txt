find_package(OpenMP REQUIRED COMPONENTS C)

add_compile_options(
  "$<$<COMPILE_LANGUAGE:C>:${ext_host_flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${ext_cuda_flags}>")
add_compile_definitions(_GNU_SOURCE EXT_LIBRARY="ext_tensor" $<$<BOOL:${EXT_CUDA}>:EXT_WITH_CUDA>)
include_directories(../include)

add_library(ext_tensor ${ext_library_kind})
add_library(ext_tensor::ext_tensor ALIAS ext_tensor)
target_include_directories(ext_tensor INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
if(ext_library_kind STREQUAL "SHARED")
  set_target_properties(ext_tensor PROPERTIES
    SOVERSION 0 LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
  target_link_libraries(ext_tensor PRIVATE OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})
  target_link_options(ext_tensor PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map"
    "LINKER:-Bsymbolic-functions,--no-undefined,-z,nodelete")
endif()

# All the library's code, for the static library and for tests that link it in another way.
add_library(ext_objects INTERFACE)
target_link_libraries(ext_objects INTERFACE ext_internals OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})
target_include_directories(ext_objects INTERFACE ../include)

# Adds an object library to ext_tensor. Files in PER_ISA are compiled once per instruction set (see
# ext_tensor/isa.h), and those in CUDA only where there is CUDA.
function(ext_add_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "SOURCES;PER_ISA;CUDA;USES")
  add_library(${name} OBJECT ${part_SOURCES} ${part_PER_ISA})
  set(targets ${name})
  if(EXT_CUDA)
    target_sources(${name} PRIVATE ${part_CUDA})
  endif()
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:C>:${ext_baseline_flags}>")
  # Ubuntu's GCC would fortify each memcpy of an element or a vector, and so make a call of it.
  # The second spelling overrides the CFLAGS of distributions that ask for it through -Wp.
  set_source_files_properties(${part_PER_ISA} PROPERTIES
    COMPILE_OPTIONS "-U_FORTIFY_SOURCE;-Wp,-U_FORTIFY_SOURCE")
  foreach(isa IN LISTS ext_wide_isas)
    add_library(${name}_${isa} OBJECT ${part_PER_ISA})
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

add_library(ext_internals INTERFACE)
target_include_directories(ext_internals INTERFACE .)
target_link_libraries(ext_internals INTERFACE ext_dlpack)

ext_add_part(ext_runtime
  SOURCES
    base/cpu.c base/crc32.c base/dtype.c base/error.c base/guard.c base/parallel.c base/size.c
    base/team.c base/threads.c base/version.c
    cuda/code.c cuda/place.c
    loop/copy.c loop/cut.c loop/gradient.c loop/plan.c loop/run_cpu.c loop/run_gpu.c
    tensor/copy.c tensor/data.c tensor/dlpack.c tensor/layout.c tensor/pinned.c tensor/storage.c
    tensor/tensor.c tensor/view.c
    cast/cast.c cast/print.c
    dispatch/access.c dispatch/alike.c dispatch/arguments.c dispatch/call.c dispatch/declaration.c
    dispatch/detach.c dispatch/dims.c dispatch/dtypes.c dispatch/expression.c dispatch/extent.c
    dispatch/broadcast.c dispatch/gradient.c dispatch/host.c
    dispatch/infer.c dispatch/load.c dispatch/memory.c dispatch/outputs.c dispatch/overlap.c
    dispatch/parse_dims.c dispatch/pointwise.c dispatch/reading.c dispatch/registry.c
    dispatch/scanner.c dispatch/shape.c dispatch/state.c
    rows/call.c rows/gather.c rows/layout.c rows/operands.c
    bound/bind.c bound/call.c bound/expressions.c bound/infer.c bound/restore.c bound/save.c
    bound/weights.c
    hosts/libtorch/call.c hosts/libtorch/schema.c
  PER_ISA
    cast/cast_cpu.c
    loop/move_cpu.c loop/rows_cpu.c loop/short_cpu.c loop/sum_cpu.c loop/track_cpu.c
    loop/transpose_cpu.c loop/walk_cpu.c
    rows/arrays_cpu.c rows/gather_cpu.c rows/reduce_cpu.c rows/run_cpu.c rows/tiles_cpu.c
  CUDA
    cuda/capture.c cuda/copy.c cuda/device.c cuda/fault.c cuda/memory.c cuda/pinned.c cuda/ranges.c
    cuda/retire.c cuda/stream.c
    loop/copy_gpu.cu loop/sum_gpu.cu cast/cast_gpu.cu rows/add_up_gpu.cu
  USES ext_internals OpenMP::OpenMP_C)
# The link binds the library's calls of its own functions, so the compiler may inline them.
target_compile_options(ext_runtime PRIVATE "$<$<COMPILE_LANGUAGE:C>:-fno-semantic-interposition>")
if(EXT_CUDA)
  target_link_libraries(ext_runtime PRIVATE CUDA::cudart_static)
else()
  target_sources(ext_runtime PRIVATE cuda/absent.c)
endif()

add_subdirectory(formula)
add_subdirectory(ops)
if(ext_library_kind STREQUAL "STATIC")
  include(../cmake/static_library.cmake)
endif()
