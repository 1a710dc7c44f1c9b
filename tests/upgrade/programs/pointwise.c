/* A pointwise op and its gradient. For a GPU, nvcc compiles this file as it is. */
#include <ext_tensor/pointwise.h>

EXT_POINTWISE(scaled_exp, (x, scale), exp(x) * scale)
EXT_POINTWISE_GRAD(scaled_exp, (x, scale), exp(x) * scale, exp(x))
