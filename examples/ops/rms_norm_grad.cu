// Compiles the program of rms_norm_grad.h for the GPU, once for each dtype.
#include <ext_tensor/rows.cuh>

#include "rms_norm_grad.h"

// All five tensors have one dtype.
#define KERNEL(symbol, dtype) EXT_ROW_KERNEL(symbol, grad, float, dtype, dtype, dtype, dtype, dtype)

KERNEL(grad_f16, EXT_FLOAT16)
KERNEL(grad_bf16, EXT_BFLOAT16)
KERNEL(grad_f32, EXT_FLOAT32)
