/* Declares the gradients of the seven elementwise ops. Each takes x, y and z_grad, and gives x_grad
 * and y_grad. */
#include <ext_tensor/isa.h>
#include <ext_tensor/numeric.h>
#include <ext_tensor/shape.h>

#include "elementwise.h"

elementwise_kernel EXT_ISA_VARIANTS(elementwise_grad_cpu);

/* A tensor's size in a dim that is counted from the end, where 1 is the last. It is 1 if there is
 * no such dim. */
static ext_extent extent_from_end(ext_call *call, const ext_tensor *tensor, int from_end) {
  int ndim = ext_tensor_ndim(tensor);
  return from_end <= ndim ? ext_extent_at(call, tensor, ndim - from_end) : ext_extent_of(1);
}

/* The shape rule. It applies `axis`, and checks that z_grad has exactly the result's shape.
 * Broadcasting alone would accept a z_grad that is smaller or larger. */
static ext_status gradient_shape(ext_call *call) {
  const ext_tensor *given_x = ext_input(call, "x"), *given_y = ext_input(call, "y");
  EXT_TRY(align_at_axis(call));
  const ext_tensor *x = ext_input(call, "x"), *y = ext_input(call, "y"),
                   *z_grad = ext_input(call, "z_grad");
  int ndim = (int)ext_max(ext_tensor_ndim(x), ext_tensor_ndim(y));
  bool fits = ext_tensor_ndim(z_grad) == ndim;
  for (int from_end = 1; from_end <= ndim; from_end++) {
    ext_extent size;
    if (!ext_extent_broadcast(call, extent_from_end(call, x, from_end),
                              extent_from_end(call, y, from_end), &size)) {
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "x has shape %s and y has shape %s, which don't broadcast",
                      ext_shape_text(given_x).chars, ext_shape_text(given_y).chars);
    }
    fits = fits && ext_extent_match(call, extent_from_end(call, z_grad, from_end), size);
  }
  if (fits) return EXT_OK;
  return ext_fail(
      EXT_INVALID_ARGUMENT,
      "z_grad has shape %s, but must have that of the result for x of shape %s and y of shape %s",
      ext_shape_text(z_grad).chars, ext_shape_text(given_x).chars, ext_shape_text(given_y).chars);
}

#define FLOATS "T: float16 | bfloat16 | float32 | float64"
#define FLOATS_AND_COMPLEX FLOATS " | complex64 | complex128"

/* Defines the op `name_grad`, and its two kernels. */
#define GRADIENT(name, fn, dtypes, operands, gradients, remark)                                  \
  static ext_status name##_cpu(ext_call *call) {                                                 \
    return EXT_ISA_PICK(elementwise_grad_cpu)(call, fn);                                         \
  }                                                                                              \
  static inline ext_status name##_gpu(ext_call *call) { return elementwise_grad_gpu(call, fn); } \
  EXT_OP(name##_grad) = {                                                                        \
      .doc = "The gradients of " #name ", each summed to its input's shape." remark,             \
      .inputs = operands ", z_grad: strided T[*]",                                               \
      .attrs = "axis: int = -1",                                                                 \
      .outputs = gradients,                                                                      \
      .types = dtypes,                                                                           \
      .cpu = name##_cpu,                                                                         \
      .gpu = EXT_GPU(name##_gpu),                                                                \
      .shape = gradient_shape,                                                                   \
      .flags = EXT_OP_POINTWISE,                                                                 \
  };

/* Each declaration says which values it reads, so that a host keeps no others for the backward
 * pass. An output with `= z_grad` is just that, if it needs no sum. */
#define SHAPES "x: shape T[*], y: shape T[*]"
#define VALUES "x: strided T[*], y: strided T[*]"
#define COMPUTED "x_grad: optional T[*], y_grad: optional T[*]"
#define ON_A_TIE " On a tie each side gets half."

GRADIENT(elementwise_add, FN_ADD, FLOATS_AND_COMPLEX, SHAPES,
         "x_grad: optional T[*] = z_grad, y_grad: optional T[*] = z_grad", "")
GRADIENT(elementwise_sub, FN_SUB, FLOATS_AND_COMPLEX, SHAPES,
         "x_grad: optional T[*] = z_grad, y_grad: optional T[*]", "")
GRADIENT(elementwise_mul, FN_MUL, FLOATS_AND_COMPLEX,
         "x: strided T[*] read for y_grad, y: strided T[*] read for x_grad", COMPUTED, "")
GRADIENT(elementwise_div, FN_DIV, FLOATS_AND_COMPLEX,
         "x: strided T[*] read for y_grad, y: strided T[*]", COMPUTED, "")
GRADIENT(elementwise_min, FN_MIN, FLOATS, VALUES, COMPUTED, ON_A_TIE)
GRADIENT(elementwise_max, FN_MAX, FLOATS, VALUES, COMPUTED, ON_A_TIE)
GRADIENT(elementwise_pow, FN_POW, FLOATS, VALUES, COMPUTED,
         " That of x is 0 where y is 0, and that of y where x is 0 and y is not negative.")
