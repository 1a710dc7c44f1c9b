// What the built-in ops share in launching kernels.
#pragma once

#include <cuda_runtime.h>
#include <ext_tensor.h>

// Follows each launch that another depends on, which would else run on scratch that is not written.
inline ext_status launch_status() {
  const cudaError_t error = cudaGetLastError();
  if (error == cudaSuccess) return EXT_OK;
  return ext_fail(error == cudaErrorMemoryAllocation ? EXT_OUT_OF_MEMORY : EXT_RUNTIME_ERROR,
                  "CUDA failed in its kernel: %s", cudaGetErrorString(error));
}

// Of the current GPU. Shared memory is in bytes.
struct gpu_traits {
  int processors, processor_shared, block_shared, most_block_shared;
};

inline ext_status find_gpu_traits(gpu_traits &traits) {
  static thread_local gpu_traits known;
  static thread_local int known_device = -1;
  int device = -1;
  if (cudaGetDevice(&device) != cudaSuccess || device != known_device) {
    known_device = -1;
    cudaDeviceGetAttribute(&known.processors, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&known.processor_shared, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                           device);
    cudaDeviceGetAttribute(&known.block_shared, cudaDevAttrMaxSharedMemoryPerBlock, device);
    cudaDeviceGetAttribute(&known.most_block_shared, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                           device);
    EXT_TRY(launch_status());
    known_device = device;
  }
  traits = known;
  return EXT_OK;
}

// From Hopper on, a kernel may start before the one ahead of it ends, once all that one's blocks
// allow it. Elsewhere these two do nothing, and an early launch is a plain one.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Comes before any access to what that kernel writes. Some block must always call it, so that later
// work follows both kernels.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

struct launch_shape {
  dim3 blocks, threads;
  size_t shared_bytes;
  void *stream;
};

// Only a kernel that follows one of the same call may be early: a stranger's may allow it too soon.
template <class... Arguments>
ext_status launch_kernel(bool is_early, void (*kernel)(Arguments...), launch_shape shape,
                         const Arguments &...arguments) {
  // Code that was built for an older GPU has no wait, even where it runs on a newer one.
  cudaFuncAttributes built{};
  if (is_early) cudaFuncGetAttributes(&built, kernel);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{shape.blocks,
                                  shape.threads,
                                  shape.shared_bytes,
                                  static_cast<cudaStream_t>(shape.stream),
                                  &early,
                                  built.ptxVersion >= 90};
  cudaLaunchKernelEx(&config, kernel, arguments...);
  return launch_status();
}
