/* Implements gpu_support.h: streams, delays and memory pools for the tests that call CUDA. */
#include "gpu_support.h"

#include <cuda.h>
#include <unistd.h>

const char *compare_cuda(cudaError_t error) {
  return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}

static void end_stream(void *stream) {
  use_stream(NULL);
  ext_status status = ext_synchronize();
  EXPECT_CUDA(cudaStreamDestroy(stream));
  EXPECT_OK(status);
}

cudaStream_t new_stream(void) {
  cudaStream_t stream = NULL;
  EXPECT_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return defer(end_stream, stream);
}

cudaStream_t use_stream(cudaStream_t stream) {
  EXPECT_OK(ext_set_stream(here, stream));
  return stream;
}

static void doze(void *unused) {
  (void)unused;
  usleep(100000);
}

void delay(cudaStream_t stream) { EXPECT_CUDA(cudaLaunchHostFunc(stream, doze, NULL)); }

int64_t pool_attribute(const ext_tensor *tensor, enum cudaMemPoolAttr which) {
  __typeof__(cuPointerGetAttribute) *attribute;
  EXPECT_CUDA(cudaGetDriverEntryPointByVersion("cuPointerGetAttribute", (void **)&attribute, 12050,
                                               0, NULL));
  cudaMemPool_t pool;
  ck_assert(attribute((void *)&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                      (CUdeviceptr)ext_tensor_data(tensor, ext_tensor_dtype(tensor))) == 0);
  int64_t bytes;
  EXPECT_CUDA(cudaMemPoolGetAttribute(pool, which, &bytes));
  return bytes;
}

void await_count(const volatile int *counter) {
  for (int tries = 0; tries < 20000 && !*counter; tries++) usleep(1000);
}
