// Internal: lets a kernel start before the one ahead of it on its stream has ended. CUDA calls this
// programmatic dependent launch, and has it from Hopper on. Elsewhere an early launch is a plain
// one.
//
// Only a kernel that follows one of the same call may be early: a stranger's may allow it too soon.
#ifndef EXT_TENSOR_DETAIL_EARLY_LAUNCH_CUH
#define EXT_TENSOR_DETAIL_EARLY_LAUNCH_CUH

#include <cuda_runtime.h>

namespace ext::detail {

// The next kernel starts once every block of this one has called this, or has ended.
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

// Code that was built for an older GPU has no such wait, nor any cluster, wherever it runs.
inline bool is_built_for_hopper(const void *kernel) {
  cudaFuncAttributes built{};
  cudaFuncGetAttributes(&built, kernel);
  return built.ptxVersion >= 90;
}

// Makes a launch early, if its kernel can wait. `attribute` becomes the launch's only one.
inline void launch_early(const void *kernel, cudaLaunchConfig_t &config,
                         cudaLaunchAttribute &attribute) {
  attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &attribute;
  config.numAttrs = is_built_for_hopper(kernel);
}

}  // namespace ext::detail

#endif
