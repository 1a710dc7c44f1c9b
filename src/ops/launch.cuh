// Helpers for launching the built-in ops' kernels: CUDA errors as statuses, the GPU's
// limits, and the launch itself.
#pragma once

#include <cuda_runtime.h>
#include <ext_tensor/numeric.h>

#include <ext_tensor/detail/early_launch.cuh>

inline ext_status status_of(cudaError_t error) {
  if (error == cudaSuccess) return EXT_OK;
  cudaGetLastError();  // or the next call would report it again
  return ext_fail(error == cudaErrorMemoryAllocation ? EXT_OUT_OF_MEMORY : EXT_RUNTIME_ERROR,
                  "CUDA failed in its kernel: %s", cudaGetErrorString(error));
}

// Whether the latest launch succeeded. Check it before launching a kernel that depends on that one,
// which would otherwise read scratch memory that was never written.
inline ext_status launch_status() { return status_of(cudaGetLastError()); }

// The limits of a GPU that decide how many blocks it runs at once. Shared memory is in bytes.
struct gpu_traits {
  int multiprocessors, threads_per_multiprocessor, shared_per_multiprocessor;
  int reserved_shared;  // what the driver keeps for itself, for each block
};

// Gives the traits of the current GPU. Each CPU thread caches those of the last one that it used.
inline ext_status find_gpu_traits(gpu_traits &traits) {
  static thread_local gpu_traits known;
  static thread_local int known_device = -1;
  int device = -1;
  if (cudaGetDevice(&device) != cudaSuccess || device != known_device) {
    known_device = -1;
    cudaDeviceGetAttribute(&known.multiprocessors, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&known.shared_per_multiprocessor,
                           cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
    cudaDeviceGetAttribute(&known.threads_per_multiprocessor,
                           cudaDevAttrMaxThreadsPerMultiProcessor, device);
    cudaDeviceGetAttribute(&known.reserved_shared, cudaDevAttrReservedSharedMemoryPerBlock, device);
    EXT_TRY(launch_status());
    known_device = device;
  }
  traits = known;
  return EXT_OK;
}

using ext::detail::let_next_kernel_start, ext::detail::wait_for_previous_kernel;

struct launch_config {
  dim3 blocks, threads;
  size_t shared_bytes;
  void *stream;
};

// Launches a kernel, and checks that it was launched. With `is_early` it may start before the
// previous kernel on the stream has ended; early_launch.cuh has the rules for that.
template <class... Arguments>
ext_status launch_kernel(bool is_early, void (*kernel)(Arguments...), launch_config shape,
                         const Arguments &...arguments) {
  cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes,
                            static_cast<cudaStream_t>(shape.stream)};
  cudaLaunchAttribute attribute;
  if (is_early)
    ext::detail::launch_early(reinterpret_cast<const void *>(kernel), config, attribute);
  cudaLaunchKernelEx(&config, kernel, arguments...);
  return launch_status();
}
