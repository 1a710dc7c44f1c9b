#include <ext_tensor/pointwise_cpu.h>

#include "arithmetic.h"

#define FLOAT_BODY(fn, T) EXT_POINTWISE_FLOATS2(fn##_##T, apply_float(fn, x, y))
#define REAL_BODY(fn, T) EXT_POINTWISE_BODY2(fn##_##T, T, T, T, apply_##T(fn, x, y))
#define COMPLEX_BODY(fn, T, real) \
  EXT_POINTWISE_BODY2(fn##_##T, T, T, T, apply_complex_##real(fn, x, y))
#define INTEGER_BODY(fn, T, bits, is_signed) \
  EXT_POINTWISE_BODY2(fn##_##T, T, T, T, (T)apply_##bits(fn, is_signed, (bits)x, (bits)y))
#define QUANTIZED_BODY(fn, name, Y)                   \
  EXT_POINTWISE_BODY2(fn##_##name, int8_t, int8_t, Y, \
                      apply_quantized(fn, *(const scales *)context, x, y))
#define BODY_NAME(fn, name) [fn] = {.computing = fn##_##name},
#define FLOAT_NAMES(fn, name) [fn] = EXT_POINTWISE_FLOAT_BODIES(fn##_##name),

/* clang-format off */
ALL_FNS(INTEGER_BODY, int8_t, uint32_t, true)
ALL_FNS(INTEGER_BODY, int16_t, uint32_t, true)
ALL_FNS(INTEGER_BODY, int32_t, uint32_t, true)
ALL_FNS(INTEGER_BODY, int64_t, uint64_t, true)
ALL_FNS(INTEGER_BODY, uint8_t, uint32_t, false)
ALL_FNS(INTEGER_BODY, uint16_t, uint32_t, false)
ALL_FNS(INTEGER_BODY, uint32_t, uint32_t, false)
ALL_FNS(INTEGER_BODY, uint64_t, uint64_t, false)
ALL_FNS(FLOAT_BODY, float)
ALL_FNS(REAL_BODY, double)
BASIC_FNS(COMPLEX_BODY, ext_complex64, float)
BASIC_FNS(COMPLEX_BODY, ext_complex128, double)
ALL_FNS(QUANTIZED_BODY, quantized, int8_t)
ALL_FNS(QUANTIZED_BODY, weighted, float)
/* clang-format on */

static const ext_pointwise_bodies bodies[EXT_COMPLEX128 + 1][FN_COUNT] = {
    [EXT_INT8] = {ALL_FNS(BODY_NAME, int8_t)},
    [EXT_INT16] = {ALL_FNS(BODY_NAME, int16_t)},
    [EXT_INT32] = {ALL_FNS(BODY_NAME, int32_t)},
    [EXT_INT64] = {ALL_FNS(BODY_NAME, int64_t)},
    [EXT_UINT8] = {ALL_FNS(BODY_NAME, uint8_t)},
    [EXT_UINT16] = {ALL_FNS(BODY_NAME, uint16_t)},
    [EXT_UINT32] = {ALL_FNS(BODY_NAME, uint32_t)},
    [EXT_UINT64] = {ALL_FNS(BODY_NAME, uint64_t)},
    [EXT_FLOAT32] = {ALL_FNS(FLOAT_NAMES, float)},
    [EXT_FLOAT64] = {ALL_FNS(BODY_NAME, double)},
    [EXT_COMPLEX64] = {BASIC_FNS(BODY_NAME, ext_complex64)},
    [EXT_COMPLEX128] = {BASIC_FNS(BODY_NAME, ext_complex128)},
};

/* The context is the dtype. */
static ext_status divide_integers(int64_t groups, void *out, const void *const *in,
                                  const void *context) {
  ext_dtype dtype = *(const ext_dtype *)context;
  size_t size = ext_dtype_size(dtype);
  bool any_zero = false;
  for (int64_t i = 0; i < groups * EXT_POINTWISE_LANES; i++) {
    any_zero |= size == 1   ? !((const uint8_t *)in[1])[i]
                : size == 2 ? !((const uint16_t *)in[1])[i]
                : size == 4 ? !((const uint32_t *)in[1])[i]
                            : !((const uint64_t *)in[1])[i];
  }
  return any_zero ? describe_zero_divisor((ext_fault){0})
                  : bodies[dtype][FN_DIV].computing(groups, out, in, NULL);
}

ext_status EXT_ISA_NAME(elementwise_cpu)(ext_call *call, binary_fn fn) {
  ext_dtype dtype = ext_computing_dtype(ext_tensor_dtype(ext_output(call, "z")));
  ext_pointwise_bodies chosen = bodies[dtype][fn];
  if (fn == FN_DIV && dtype <= EXT_UINT64) chosen.computing = divide_integers;
  return ext_pointwise_cpu(call, chosen, &dtype);
}

ext_status EXT_ISA_NAME(quantized_cpu)(ext_call *call, binary_fn fn, scales steps) {
  static const ext_pointwise_bodies quantized[] = {ALL_FNS(BODY_NAME, quantized)};
  static const ext_pointwise_bodies weighted[] = {ALL_FNS(BODY_NAME, weighted)};
  bool has_weight = ext_tensor_dtype(ext_input(call, "y")) == EXT_FLOAT32;
  return ext_pointwise_cpu(call, (has_weight ? weighted : quantized)[fn], &steps);
}
