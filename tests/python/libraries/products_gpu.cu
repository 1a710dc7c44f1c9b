// The GPU kernel of the row program in products.h.
#include <ext_tensor/rows.cuh>

#include "products.h"

EXT_ROW_KERNEL(squares_f32, squares, float, EXT_FLOAT32, EXT_FLOAT32)
