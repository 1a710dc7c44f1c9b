# Decides whether GPU kernels are built, with which nvcc, and for which GPUs. ext_tensor's own build
# and ext_add_op_library both use it.

# Declares the option EXT_CUDA, and enables the language if it is on. This is a macro because CMake
# can't enable a language within a function.
macro(ext_enable_cuda)
  if(NOT DEFINED EXT_CUDA OR EXT_CUDA)
    ext_choose_nvcc_()
  endif()
  if(EXT_CUDA AND NOT CMAKE_CUDA_COMPILER_LOADED)
    ext_choose_architectures_()
    enable_language(CUDA)
  endif()
endmacro()

# Looks for nvcc unless the user named one, and makes EXT_CUDA on by default if there is one.
function(ext_choose_nvcc_)
  set(has_nvcc ON)
  if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
    find_program(ext_nvcc nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
    if(ext_nvcc)
      set(CMAKE_CUDA_COMPILER "${ext_nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
    else()
      set(has_nvcc OFF)
      message(STATUS "No nvcc is on PATH or in CUDA_HOME, so GPU kernels can't be built")
    endif()
  endif()
  option(EXT_CUDA "Build the GPU kernels (the default where there is an nvcc)" ${has_nvcc})
endfunction()

# Unless the user chose the architectures, builds for this machine's GPU, or for any if it has none.
function(ext_choose_architectures_)
  if(DEFINED CMAKE_CUDA_ARCHITECTURES OR NOT "$ENV{CUDAARCHS}" STREQUAL "")
    return()
  endif()
  ext_is_gpu_visible_(is_visible)
  if(is_visible)
    set(chosen native)
  else()
    ext_read_settings_(portable_gpu_architectures)
    set(chosen ${portable_gpu_architectures})
    message(STATUS "No GPU is visible, so the kernels are built for any: ${chosen}. "
                   "That takes longer than for one, which CUDAARCHS can name.")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${chosen}" CACHE STRING "GPU architectures")
endfunction()

function(ext_is_gpu_visible_ result)
  set(${result} OFF PARENT_SCOPE)
  # An empty value or -1 hides every GPU from CUDA, though nvidia-smi still lists them.
  if(DEFINED ENV{CUDA_VISIBLE_DEVICES} AND "$ENV{CUDA_VISIBLE_DEVICES}" MATCHES "^(-1)?$")
    return()
  endif()
  execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE status OUTPUT_VARIABLE gpus ERROR_QUIET)
  if(status EQUAL 0 AND gpus MATCHES "GPU [0-9]")
    set(${result} ON PARENT_SCOPE)
  endif()
endfunction()
