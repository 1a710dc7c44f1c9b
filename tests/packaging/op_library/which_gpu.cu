// The GPU kernel of `which`. It gives -1.
#include <ext_tensor/cuda.cuh>

__global__ void mark(int32_t *y) { *y = -1; }

extern "C" ext_status which_gpu(ext_call *call) {
  ext_tensor *y = ext_output(call, "y");
  mark<<<1, 1, 0, ext::stream_of(y)>>>(ext::mutable_data<int32_t>(y));
  return EXT_OK;
}
