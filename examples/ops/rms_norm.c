/* RMSNorm, written by hand on the row layer (docs/rows.md). norms.op says the same in one line. */
#include <ext_tensor/rows_cpu.h>

#define real float
#include "rms_norm.h"

EXT_ROW_CONSTANTS(set_constants) {
  EXT_CONSTANT(WIDTH) = (double)ext_dim(call, "H");
  EXT_CONSTANT(EPS) = ext_attr_float(call, "eps");
}

static ext_status on_cpu(ext_call *call) { return EXT_ROWS_CPU(call, norm, float, set_constants); }

#ifdef EXT_WITH_CUDA
extern const ext_row_kernel norm_f16, norm_bf16, norm_f32;

static ext_status on_gpu(ext_call *call) {
  return EXT_ROWS_GPU(call, norm, set_constants, &norm_f16, &norm_bf16, &norm_f32);
}
#endif

EXT_OP(rms_norm) = {
    .doc = "Divides each row by its root mean square.",
    .inputs = "x: strided T[..., H], weight: strided T[H]",
    .attrs = "eps: float = 1e-6",
    .outputs = "y: T[..., H]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = on_cpu,
    .gpu = EXT_GPU(on_gpu),
    .flags = EXT_OP_ROWWISE,
};
