/* The op `cast` and its gradient. The runtime has the conversions, so both are one call to it. */
#include <ext_tensor.h>

static ext_status cast(ext_call *call) {
  return ext_tensor_copy_from(ext_output(call, "y"), ext_input(call, "x"));
}

EXT_OP(cast) = {
    .doc =
        "Converts x to another dtype, rounding once. Floats saturate as integers; integers wrap.",
    .inputs = "x: strided any[*]",
    .attrs = "dtype: O",
    .outputs = "y: O[*]",
    .types = "O: any",
    .cpu = cast,
    .gpu = EXT_GPU(cast),
    .flags = EXT_OP_POINTWISE,
};

static ext_status cast_grad(ext_call *call) {
  ext_tensor *x_grad = ext_output(call, "x_grad");
  return x_grad ? ext_tensor_copy_from(x_grad, ext_input(call, "y_grad")) : EXT_OK;
}

/* The dtypes that can hold a gradient. */
#define INEXACT \
  "float8_e4m3fn | float8_e5m2 | float16 | bfloat16 | float32 | float64 | complex64 | complex128"

EXT_OP(cast_grad) = {
    .doc = "The gradient of cast, which is y_grad in x's dtype.",
    .inputs = "x: shape T[...], y_grad: strided O[...]",
    .attrs = "dtype: O",
    .outputs = "x_grad: optional T[...]",
    .types = "T: " INEXACT "; O: " INEXACT,
    .cpu = cast_grad,
    .gpu = EXT_GPU(cast_grad),
    .flags = EXT_OP_POINTWISE,
};
