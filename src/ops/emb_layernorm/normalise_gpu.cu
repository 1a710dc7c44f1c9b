// The kernels of `normalise` in programs.h. A scale and bias that none takes as they are get cast.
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
