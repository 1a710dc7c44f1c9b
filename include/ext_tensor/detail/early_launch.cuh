// Internal: lets a kernel start before the previous one on its stream has ended, so that its
// start-up and its independent work overlap that kernel. CUDA calls this programmatic dependent
// launch, and has it from Hopper on. On older GPUs an early launch is an ordinary one.
//
//   previous kernel   | work | let_next_kernel_start | more work          |
//   early kernel                                     | own work | wait... | uses its results |
//
// Launch a kernel early only after another of the same op call. Someone else's kernel might allow
// the start while it is still writing this op's inputs.
#ifndef EXT_TENSOR_DETAIL_EARLY_LAUNCH_CUH
#define EXT_TENSOR_DETAIL_EARLY_LAUNCH_CUH

#include <cuda_runtime.h>

namespace ext::detail {

// The next kernel may start once every block of this one has called this, or has ended.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Call this before any access to what the previous kernel writes. At least one block must always
// call it, so that later work on the stream follows both kernels.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Code that was compiled for an older GPU has no such wait, and no clusters, even on a Hopper.
inline bool is_built_for_hopper(const void *kernel) {
  cudaFuncAttributes built{};
  cudaFuncGetAttributes(&built, kernel);
  return built.ptxVersion >= 90;
}

// Marks a launch as early, if its kernel was compiled with the wait. `attribute` is storage that
// must last until the launch, and replaces any other attribute in `config`.
inline void launch_early(const void *kernel, cudaLaunchConfig_t &config,
                         cudaLaunchAttribute &attribute) {
  attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &attribute;
  config.numAttrs = is_built_for_hopper(kernel);
}

}  // namespace ext::detail

#endif
