/* Streams for the tests that call CUDA themselves. */
#pragma once

#include <cuda_runtime_api.h>

#include "support.h"

const char *compare_cuda(cudaError_t error);

#define EXPECT_CUDA(...) EXPECT(compare_cuda(__VA_ARGS__))

/* A stream that the default one does not wait for. It outlives the tensors kept after it. */
cudaStream_t new_stream(void);

/* Makes `stream` current, and gives it back. */
cudaStream_t use_stream(cudaStream_t stream);

/* Delays what is queued next on `stream`, so that work which fails to wait for it runs first. */
void delay(cudaStream_t stream);

/* A count of bytes, of the pool that `tensor` came from. */
int64_t pool_attribute(const ext_tensor *tensor, enum cudaMemPoolAttr which);

/* Waits, with no call to the library, until another thread has counted a call. */
void await_count(const volatile int *counter);
