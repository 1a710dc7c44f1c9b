/* What shipped.c and shipped_gpu.cu have in common. */
#pragma once

#include <ext_tensor.h>
#include <ext_tensor/fault.h>

EXT_BEGIN_C

ext_kernel kv_write_gpu, add_rms_norm_gpu, silu_and_mul_gpu, sgd_step_gpu, positives_gpu;

/* The values are the token, its position, and the length of the cache. */
ext_fault_describer describe_bad_position;

EXT_END_C
