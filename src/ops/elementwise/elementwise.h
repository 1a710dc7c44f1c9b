/* What the elementwise ops share between their files. */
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

/* Each applies X to some of the functions, and passes the rest of its arguments on. */
#define BASIC_FNS(X, ...) \
  X(FN_ADD, __VA_ARGS__) X(FN_SUB, __VA_ARGS__) X(FN_MUL, __VA_ARGS__) X(FN_DIV, __VA_ARGS__)
#define FNS_BUT_POW(X, ...) BASIC_FNS(X, __VA_ARGS__) X(FN_MIN, __VA_ARGS__) X(FN_MAX, __VA_ARGS__)
#define ALL_FNS(X, ...) FNS_BUT_POW(X, __VA_ARGS__) X(FN_POW, __VA_ARGS__)

typedef struct scales {
  float x, y, inverse_out;
} scales;

typedef ext_status elementwise_kernel(ext_call *call, binary_fn fn);
typedef ext_status quantized_kernel(ext_call *call, binary_fn fn, scales steps);

elementwise_kernel elementwise_gpu, elementwise_integer_gpu, gradient_gpu;
quantized_kernel quantized_gpu;

ext_kernel align_at_axis;
ext_fault_describer describe_zero_divisor;

EXT_END_C
