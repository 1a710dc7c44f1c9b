// From Hopper on, a kernel may start before the one ahead of it ends, once all that one's blocks
// allow it. Elsewhere these do nothing, and the launch is a plain one.
#pragma once

#include <cuda_runtime.h>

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
void launch_kernel(bool is_early, void (*kernel)(Arguments...), launch_shape shape,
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
}
