// The GPU kernels of the row program `normalise` in programs.h. After its computing type, each
// lists the dtypes of the tables, scale, bias and y. For any other mix, the row layer casts scale
// and bias to suit one of these.
#include <ext_tensor/rows.cuh>

#include "emb_layernorm.h"
#include "programs.h"

EXT_ROW_KERNEL(normalise_f16, normalise, float, EXT_FLOAT16, EXT_FLOAT16, EXT_FLOAT16, EXT_FLOAT16)
EXT_ROW_KERNEL(normalise_bf16, normalise, float, EXT_BFLOAT16, EXT_BFLOAT16, EXT_BFLOAT16,
               EXT_BFLOAT16)
EXT_ROW_KERNEL(normalise_f16_f32, normalise, float, EXT_FLOAT16, EXT_FLOAT32, EXT_FLOAT32,
               EXT_FLOAT16)
EXT_ROW_KERNEL(normalise_bf16_f32, normalise, float, EXT_BFLOAT16, EXT_FLOAT32, EXT_FLOAT32,
               EXT_BFLOAT16)
EXT_ROW_KERNEL(normalise_f32, normalise, float, EXT_FLOAT32, EXT_FLOAT32, EXT_FLOAT32, EXT_FLOAT32)
EXT_ROW_KERNEL(normalise_f64, normalise, double, EXT_FLOAT64, EXT_FLOAT64, EXT_FLOAT64, EXT_FLOAT64)
