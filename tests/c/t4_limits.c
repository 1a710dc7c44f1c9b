/* Makes any GPU report the limits of a T4, the smallest that is supported, so that the built-in ops
 * choose the tiles and grids that they would there. The linker's --wrap sends the library's calls
 * here. */
#include <cuda_runtime_api.h>

cudaError_t __real_cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int gpu);

cudaError_t __wrap_cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int gpu) {
  switch (which) {
    case cudaDevAttrMultiProcessorCount: *value = 40; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 1024; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = 64 << 10; break;
    case cudaDevAttrReservedSharedMemoryPerBlock: *value = 0; break;
    default: return __real_cudaDeviceGetAttribute(value, which, gpu);
  }
  return cudaSuccess;
}
