// Compiles the program of rms_norm.h for the GPU, once for each dtype.
#include <ext_tensor/rows.cuh>

#include "rms_norm.h"

// Each line is a kernel's name, its program, its computing type, and the dtypes of x, weight and y.
EXT_ROW_KERNEL(norm_f16, norm, float, EXT_FLOAT16, EXT_FLOAT16, EXT_FLOAT16)
EXT_ROW_KERNEL(norm_bf16, norm, float, EXT_BFLOAT16, EXT_BFLOAT16, EXT_BFLOAT16)
EXT_ROW_KERNEL(norm_f32, norm, float, EXT_FLOAT32, EXT_FLOAT32, EXT_FLOAT32)
