/* What windows.c and windows_gpu.cu share. */
#pragma once

#include <ext_tensor/fault.h>

EXT_BEGIN_C
ext_kernel window_sums_gpu;
ext_fault_describer describe_negative;
EXT_END_C
