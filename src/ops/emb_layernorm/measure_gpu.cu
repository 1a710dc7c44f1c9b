// The kernels of `measure` in programs.h.
#include <ext_tensor/rows.cuh>

#include "emb_layernorm.h"
#include "programs.h"

EXT_ROW_KERNEL(measure_f16, measure, float, EXT_FLOAT16, EXT_FLOAT32, EXT_FLOAT16)
EXT_ROW_KERNEL(measure_bf16, measure, float, EXT_BFLOAT16, EXT_FLOAT32, EXT_BFLOAT16)
EXT_ROW_KERNEL(measure_f32, measure, float, EXT_FLOAT32, EXT_FLOAT32, EXT_FLOAT32)
EXT_ROW_KERNEL(measure_f64, measure, double, EXT_FLOAT64, EXT_FLOAT64, EXT_FLOAT64)
