// The GPU kernels of the row program `make_records` in programs.h. After its computing type, each
// lists the dtypes of the tables, scale and y_grad.
#include <ext_tensor/rows.cuh>

#include "emb_layernorm.h"
#include "programs.h"

EXT_ROW_KERNEL(records_f16, make_records, float, EXT_FLOAT16, EXT_FLOAT32, EXT_FLOAT16)
EXT_ROW_KERNEL(records_bf16, make_records, float, EXT_BFLOAT16, EXT_FLOAT32, EXT_BFLOAT16)
EXT_ROW_KERNEL(records_f32, make_records, float, EXT_FLOAT32, EXT_FLOAT32, EXT_FLOAT32)
EXT_ROW_KERNEL(records_f64, make_records, double, EXT_FLOAT64, EXT_FLOAT64, EXT_FLOAT64)
