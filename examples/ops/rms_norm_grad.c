/* The gradient of rms_norm.c, also written by hand on the row layer. */
#include <ext_tensor/rows_cpu.h>

#define real float
#include "rms_norm_grad.h"

EXT_ROW_CONSTANTS(set_constants) {
  EXT_CONSTANT(WIDTH) = (double)ext_dim(call, "H");
  EXT_CONSTANT(EPS) = ext_attr_float(call, "eps");
}

static ext_status on_cpu(ext_call *call) { return EXT_ROWS_CPU(call, grad, float, set_constants); }

#ifdef EXT_WITH_CUDA
extern const ext_row_kernel grad_f16, grad_bf16, grad_f32;

static ext_status on_gpu(ext_call *call) {
  return EXT_ROWS_GPU(call, grad, set_constants, &grad_f16, &grad_bf16, &grad_f32);
}
#endif

EXT_OP(rms_norm_grad) = {
    .inputs = "x: strided T[..., H], weight: strided T[H], y_grad: strided T[..., H]",
    .attrs = "eps: float = 1e-6",
    .outputs = "x_grad: optional T[..., H], weight_grad: optional T[H]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = on_cpu,
    .gpu = EXT_GPU(on_gpu),
    .flags = EXT_OP_ROWWISE,
};
