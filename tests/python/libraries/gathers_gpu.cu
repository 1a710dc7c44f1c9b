// The GPU kernels of the row programs in gathers.h.
#include <ext_tensor/rows.cuh>

#include "gathers.h"

EXT_ROW_KERNEL(stores_f32, stores, float, EXT_FLOAT32, EXT_FLOAT32, EXT_FLOAT32)
EXT_ROW_KERNEL(surveys_f32, surveys, float, EXT_FLOAT32, EXT_FLOAT32)
