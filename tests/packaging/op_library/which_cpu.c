/* The CPU kernel of `which`. It gives the vector width, in bits, that it was compiled for. */
#include <ext_tensor/isa.h>
#include <shift.h>

_Static_assert(SCALE < SHIFT, "each variant sees the target's definitions and folders");

ext_status EXT_ISA_NAME(which_cpu)(ext_call *call) {
  int32_t *y = ext_tensor_mutable_data(ext_output(call, "y"), EXT_INT32);
#if defined(__AVX512F__)
  *y = 512;
#elif defined(__AVX2__)
  *y = 256;
#else
  *y = 128;
#endif
  return EXT_OK;
}
