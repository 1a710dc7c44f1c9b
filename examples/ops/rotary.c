/* Declares rotary embedding. Its kernels are in rotary_cpu.c and rotary.cu. */
#include <ext_tensor/isa.h>

EXT_ISA_KERNEL(rotary_cpu) /* picks the build of rotary_cpu.c that suits this CPU */
ext_kernel rotary_gpu;     /* defined in rotary.cu */

EXT_OP(rotary) = {
    .doc = "Rotates values d and D + d of each head of q and k by their token's angle, in place.",
    .inputs =
        "q: mut strided T[N, _, 2 * D], k: mut strided T[N, _, 2 * D], "
        "cos: float32[N, D], sin: float32[N, D]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = rotary_cpu,
    .gpu = EXT_GPU(rotary_gpu),
};
