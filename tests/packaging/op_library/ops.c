/* The ops of the test library. Their results show which definitions, include folders and
 * instruction sets reached each compiler. */
#include <ext_tensor/pointwise.h>
#include <shift.h>

EXT_POINTWISE(affine, (x), SHIFT + (x * SCALE))
EXT_POINTWISE_GRAD(affine, (x), SCALE)

#if SCALE != 3
EXT_POINTWISE(left_out, (x), no_such_function(x))
#endif

/* A comment that says EXT_ISA_NAME(which_cpu) must not get this file compiled three times. */
EXT_ISA_KERNEL(which_cpu)
ext_kernel which_gpu;

EXT_OP(which) = {
    .doc = "Gives the \"width\" of the EXT_ISA_NAME(variant) that ran, or -1 on the GPU.",
    .inputs = "x: float32[1]",
    .outputs = "y: int32[1]",
    .cpu = which_cpu,
    .gpu = EXT_GPU(which_gpu),
};
