// A GPU kernel in which Thrust throws, as it asks for more memory than there is.
#include <ext_tensor.h>
#include <thrust/device_vector.h>

static ext_status ask_for_too_much(ext_call *) {
  thrust::device_vector<char> petabyte(1ULL << 50);
  return EXT_OK;
}

EXT_OP(exhausts) = {.inputs = "x: float32[N]", .gpu = ask_for_too_much};
