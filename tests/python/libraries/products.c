/* Uses EXT_SET_PRODUCT, whose two factors a GPU keeps apart. */
#include <ext_tensor/rows_cpu.h>

#define real float
#include "products.h"

static ext_status on_cpu(ext_call *call) { return EXT_ROWS_CPU(call, squares, float, NULL); }

#ifdef EXT_WITH_CUDA
extern const ext_row_kernel squares_f32;

static ext_status on_gpu(ext_call *call) { return EXT_ROWS_GPU(call, squares, NULL, &squares_f32); }
#endif

EXT_OP(square) = {
    .doc = "Gives the squares, and sums of: the squares twice, the squares plus 1, and x.",
    .inputs = "x: strided float32[..., H]",
    .outputs =
        "y: float32[..., H], kept: float32[...], read: float32[...], raised: float32[...], "
        "replaced: float32[...]",
    .cpu = on_cpu,
    .gpu = EXT_GPU(on_gpu),
};
