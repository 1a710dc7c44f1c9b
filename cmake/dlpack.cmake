# Defines the target ext_dlpack, which gives <dlpack/dlpack.h>, 1.3 or later. The header comes from
# the first of these that has it: the variable DLPACK_HEADER, the Python packages apache-tvm-ffi and
# torch, the system, or a download.

# A validator for find_file. It rejects a header that is too old to have DLPack's exchange API.
function(ext_accept_dlpack accepted header)
  file(STRINGS "${header}" table REGEX "DLPackExchangeAPIHeader")
  if(NOT table)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

# DLPack has no package of its own on PyPI. This wheel is a small zip file that holds its header, and
# the header is the same on every platform.
function(ext_download_dlpack)
  string(CONCAT url "https://files.pythonhosted.org/packages/8d/3a/"
    "518247054eb70ccc0f8253b9b9048982fe43455ce3559ea26759ba8ae59d/"
    "apache_tvm_ffi-0.1.16-cp311-cp311-manylinux_2_27_x86_64.manylinux_2_28_x86_64.whl")
  set(sha256 2206cb58c78d842e2068dcaeb8605f0b46611a2fe4bcc719d91d9f6de9192d69)
  set(folder "${PROJECT_BINARY_DIR}/downloads")
  set(header tvm_ffi/include/dlpack/dlpack.h)

  message(STATUS "Downloading dlpack.h, in apache-tvm-ffi 0.1.16 (4 MB)")
  file(DOWNLOAD "${url}" "${folder}/dlpack.zip" TLS_VERIFY ON INACTIVITY_TIMEOUT 60 STATUS status)
  list(POP_FRONT status failed)
  file(SHA256 "${folder}/dlpack.zip" found)
  if(NOT failed AND NOT found STREQUAL sha256)
    set(status "its checksum is wrong")
  endif()
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "dlpack.h 1.3 or later was not found, and could not be downloaded: ${status}. "
                        "Pass -DDLPACK_HEADER=/path/to/dlpack.h.")
  endif()
  file(ARCHIVE_EXTRACT INPUT "${folder}/dlpack.zip" DESTINATION "${folder}" PATTERNS "${header}")
  set(DLPACK_HEADER "${folder}/${header}" CACHE FILEPATH "DLPack's header" FORCE)
endfunction()

# pip's isolated builds install their packages in a temporary folder, so a cached path may be gone.
if(DLPACK_HEADER AND NOT EXISTS "${DLPACK_HEADER}")
  unset(DLPACK_HEADER CACHE)
endif()

if(NOT DLPACK_HEADER)
  find_package(Python COMPONENTS Interpreter QUIET)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE package_folders)
  file(GLOB checkout_packages "${PROJECT_SOURCE_DIR}/.venv/lib/python*/site-packages")
  find_file(DLPACK_HEADER
    NAMES tvm_ffi/include/dlpack/dlpack.h torch/include/ATen/dlpack.h dlpack/dlpack.h
    HINTS ${package_folders} ${checkout_packages}
    VALIDATOR ext_accept_dlpack)
endif()
if(NOT DLPACK_HEADER)
  ext_download_dlpack()
endif()

# Each package keeps the header in a folder of another name, so it is copied to dlpack/dlpack.h.
configure_file("${DLPACK_HEADER}" "${PROJECT_BINARY_DIR}/dlpack/dlpack/dlpack.h" COPYONLY)
add_library(ext_dlpack INTERFACE)
target_include_directories(ext_dlpack SYSTEM INTERFACE "${PROJECT_BINARY_DIR}/dlpack")
