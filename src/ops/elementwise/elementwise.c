/* Declares the seven elementwise ops, and defines their typed C functions. */
#include "elementwise.h"

#include <ext_tensor/isa.h>

#include "../typed_call.h"

elementwise_kernel EXT_ISA_VARIANTS(elementwise_cpu);

ext_status describe_zero_divisor(ext_fault fault) {
  (void)fault;
  return ext_fail(EXT_INVALID_ARGUMENT, "y holds a zero, and integers can't be divided by zero");
}

#define REALS                                                                                  \
  "T: int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 | float16 | bfloat16 | " \
  "float32 | float64"
#define NUMBERS REALS " | complex64 | complex128"

#define ELEMENTWISE_ARGS \
  ARGS(ext_arg_tensor(NULL, x), ext_arg_tensor(NULL, y), ext_arg_int(NULL, axis))

/* Defines one op: its two kernels, its declaration and its typed C functions. */
#define ELEMENTWISE(name, fn, dtypes, summary)                                                     \
  static ext_status name##_cpu(ext_call *call) { return EXT_ISA_PICK(elementwise_cpu)(call, fn); } \
  static inline ext_status name##_gpu(ext_call *call) { return elementwise_gpu(call, fn); }        \
  EXT_OP(name) = {                                                                                 \
      .doc = summary                                                                               \
      " An axis of -1 broadcasts as NumPy does; any other is the dim at which the operand of "     \
      "lower rank starts.",                                                                        \
      .inputs = "x: strided T[*], y: strided T[*]",                                                \
      .attrs = "axis: int = -1",                                                                   \
      .outputs = "z: T[*]",                                                                        \
      .types = dtypes,                                                                             \
      .cpu = name##_cpu,                                                                           \
      .gpu = EXT_GPU(name##_gpu),                                                                  \
      .shape = align_at_axis,                                                                      \
      .flags = EXT_OP_POINTWISE,                                                                   \
  };                                                                                               \
  ext_tensor *ext_##name(const ext_tensor *x, const ext_tensor *y, int axis) {                     \
    return call_new(name##_op, ELEMENTWISE_ARGS);                                                  \
  }                                                                                                \
  ext_status ext_##name##_into(ext_tensor *out, const ext_tensor *x, const ext_tensor *y,          \
                               int axis) {                                                         \
    return call_into(__func__, out, name##_op, ELEMENTWISE_ARGS);                                  \
  }

ELEMENTWISE(elementwise_add, FN_ADD, NUMBERS, "x + y.")
ELEMENTWISE(elementwise_sub, FN_SUB, NUMBERS, "x - y.")
ELEMENTWISE(elementwise_mul, FN_MUL, NUMBERS, "x * y.")
ELEMENTWISE(elementwise_div, FN_DIV, NUMBERS, "x / y, truncated toward zero for integers.")
ELEMENTWISE(elementwise_min, FN_MIN, REALS, "The smaller of x and y, or NaN if either is.")
ELEMENTWISE(elementwise_max, FN_MAX, REALS, "The larger of x and y, or NaN if either is.")
ELEMENTWISE(elementwise_pow, FN_POW, REALS, "x to the power of y.")
