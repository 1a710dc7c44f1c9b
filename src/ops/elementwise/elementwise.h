/* The elementwise family: add, sub, mul, div, min, max and pow, their gradients, and a quantized
 * form. All are pointwise ops of two inputs, and share their kernels, which take the function as a
 * `binary_fn`.
 *
 *                 declarations    one element    kernels
 *   the ops       elementwise.c   arithmetic.h   elementwise_{cpu.c,gpu.cu}, integer_*
 *   gradients     gradient.c      gradient.h     gradient_*
 *   quantized     quantized.c     arithmetic.h   quantized_*
 *
 * axis.c has their shape rule, and power.h a fast pow. */
#pragma once

#include <ext_tensor/fault.h>

EXT_BEGIN_C

/* In the order of quantized_elementwise's `fn`. */
typedef enum binary_fn {
  FN_ADD,
  FN_SUB,
  FN_MUL,
  FN_DIV,
  FN_MIN,
  FN_MAX,
  FN_POW,
  FN_COUNT
} binary_fn;

/* Lists of functions. Each calls X(fn, ...) for its own, with the rest of its arguments. The basic
 * ones are those that complex numbers have. */
#define BASIC_FNS(X, ...) \
  X(FN_ADD, __VA_ARGS__) X(FN_SUB, __VA_ARGS__) X(FN_MUL, __VA_ARGS__) X(FN_DIV, __VA_ARGS__)
#define FNS_BUT_POW(X, ...) BASIC_FNS(X, __VA_ARGS__) X(FN_MIN, __VA_ARGS__) X(FN_MAX, __VA_ARGS__)
#define ALL_FNS(X, ...) FNS_BUT_POW(X, __VA_ARGS__) X(FN_POW, __VA_ARGS__)

/* For quantized_elementwise: the real value of one step of x and of y, and 1 over that of the
 * output. */
typedef struct quantized_scales {
  float x, y, inverse_out;
} quantized_scales;

typedef ext_status elementwise_kernel(ext_call *call, binary_fn fn);
typedef ext_status quantized_kernel(ext_call *call, binary_fn fn, quantized_scales scales);

elementwise_kernel elementwise_gpu, elementwise_integer_gpu, elementwise_grad_gpu;
quantized_kernel quantized_gpu;

/* The shape rule for the attribute `axis`. */
ext_kernel align_at_axis;

/* The error for a division of integers by zero, on either device. */
ext_fault_describer describe_zero_divisor;

EXT_END_C
