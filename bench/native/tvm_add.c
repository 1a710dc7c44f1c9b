/* add(x, y, out) on the C ABI of apache-tvm-ffi, as a peer for the overhead of a call. calls.py
 * builds it as C for the CPU, and as CUDA for a GPU. */
#include <stdbool.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#ifdef __CUDACC__
static __global__ void add_kernel(float *out, const float *x, const float *y, int64_t size) {
  for (int64_t i = threadIdx.x; i < size; i += blockDim.x) out[i] = x[i] + y[i];
}

static bool add(float *out, const float *x, const float *y, int64_t size, DLDevice device) {
  cudaStream_t stream = (cudaStream_t)TVMFFIEnvGetStream(device.device_type, device.device_id);
  add_kernel<<<1, 128, 0, stream>>>(out, x, y, size);
  return cudaGetLastError() == cudaSuccess;
}
#else
static bool add(float *out, const float *x, const float *y, int64_t size, DLDevice device) {
  for (int64_t i = 0; i < size; i++) out[i] = x[i] + y[i];
  return device.device_type == kDLCPU;
}
#endif

/* The argument's tensor, or NULL unless it is a dense vector of floats. */
static const DLTensor *vector_of(const TVMFFIAny *arg) {
  const DLTensor *t = NULL;
  if (arg->type_index == kTVMFFIDLTensorPtr) t = (const DLTensor *)arg->v_ptr;
  if (arg->type_index == kTVMFFITensor) t = (const DLTensor *)(arg->v_obj + 1);
  bool fits = t && t->ndim == 1 && t->dtype.code == kDLFloat && t->dtype.bits == 32;
  return fits && (!t->strides || t->strides[0] == 1) ? t : NULL;
}

#ifdef __cplusplus
extern "C"
#endif
    int __tvm_ffi_add(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  const DLTensor *t[3] = {NULL};
  for (int i = 0; count == 3 && i < count; i++) t[i] = vector_of(&args[i]);
  if (t[0] && t[1] && t[2] && t[0]->shape[0] == t[1]->shape[0] &&
      t[0]->shape[0] == t[2]->shape[0] &&
      add((float *)t[2]->data, (float *)t[0]->data, (float *)t[1]->data, t[0]->shape[0],
          t[0]->device))
    return 0;
  TVMFFIErrorSetRaisedFromCStr("ValueError", "add takes three float32 vectors of one length");
  return -1;
}
