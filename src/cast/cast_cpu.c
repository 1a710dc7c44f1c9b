/* Casts on the CPU.
 *
 * A vectorised loop for each of the 300 or so pairs of dtypes, in three instruction sets, would be
 * far too much code. So only the common pairs have a direct loop. Any other cast chains two or
 * three of those, through dtypes that lose nothing on the way:
 *
 *   float8_e5m2 -> float32 -> int16        complex128 -> float64 -> float32 -> float8_e4m3fn
 *
 * The loop in src/loop/ widens 16-bit floats to float32 before a body, and narrows them after it.
 * So no body reads one. A body "to FLOAT16" writes float32s that are rounded to odd (see
 * convert.h), and serves bfloat16 as well. */
#include <ext_tensor/detail/convert.h>
#include <ext_tensor/isa.h>

#include "base/dtype.h"
#include "cast/cast.h"
#include "cast/through_int32.h"

EXT_INLINE bool is_complex(ext_dtype dtype) {
  return dtype == EXT_COMPLEX64 || dtype == EXT_COMPLEX128;
}
EXT_INLINE bool fits_a_float(ext_dtype dtype) {
  return dtype == EXT_FLOAT32 || ext_element_size_(dtype) <= 2;
}

/* Stores an int64 or a uint64, clamped. Before AVX-512 that can't be vectorised, so the quickest
 * way is one branch that is rarely taken. */
EXT_INLINE void store_long_integer(ext_dtype to, void *out, double value) {
  if (__builtin_expect(fabs(value) < 0x1p63, 1)) {
    *(int64_t *)out = to == EXT_UINT64 ? ext_max((int64_t)value, 0) : (int64_t)value;
  } else {
    ext_store_double_(to, out, value, 0);
  }
}

/* Rounds to odd. A float can't hold all of an int32 beyond 2^24. There the low byte is cleared, and
 * the bit above it is set if that byte was not zero. */
EXT_INLINE float odd_float_of_int32(int32_t value) {
  bool fits = (uint32_t)value + (1U << 24) < 1U << 25;
  return (float)(fits ? value : (value | ((value & 0xff) + 0xff)) & ~0xff);
}

/* Rounds to odd at 13 bits, which is two more than a 16-bit float has. A float holds that exactly,
 * even where bfloat16 is subnormal, so the conversion needs no correction as
 * ext_odd_float_'s does. */
EXT_INLINE float odd_float_of_double(double value) {
  const uint64_t lost = (UINT64_C(1) << (53 - 13)) - 1;
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  bits = (bits | ((bits & lost) + lost)) & ~lost;
  memcpy(&value, &bits, sizeof bits);
  return (float)value;
}

/* ext_cast_element_, in forms that vectorise. */
EXT_INLINE void cast_computed(ext_dtype to, void *out, ext_dtype from, const void *in) {
  if (to == EXT_FLOAT16) {
    *(float *)out = from == EXT_FLOAT64  ? odd_float_of_double(*(const double *)in)
                    : from == EXT_INT32  ? odd_float_of_int32(*(const int32_t *)in)
                    : from == EXT_UINT32 ? odd_float_of_double(*(const uint32_t *)in)
                                         : ext_odd_float_of_integer_(ext_load_integer_(from, in),
                                                                     from == EXT_UINT64);
  } else if (from == EXT_FLOAT32 && (to == EXT_INT64 || to == EXT_UINT64)) {
    store_long_integer(to, out, *(const float *)in);
  } else if (from == EXT_FLOAT64 && (to == EXT_INT64 || to == EXT_UINT64)) {
    store_long_integer(to, out, *(const double *)in);
  } else if (from == EXT_UINT32 && to == EXT_FLOAT32) { /* by way of int64 it would be scalar */
    *(float *)out = (float)*(const uint32_t *)in;
  } else {
    ext_cast_element_(to, out, from, in);
  }
}

EXT_INLINE ext_status cast_groups(ext_dtype to, void *out, ext_dtype from, const void *in,
                                  int64_t groups) {
  const int to_size = ext_element_size_(ext_computing_dtype(to)),
            from_size = ext_element_size_(ext_computing_dtype(from));
  const int64_t count = groups * EXT_POINTWISE_LANES;
  const int64_t done = cast_through_int32(to, out, from, in, count);
#pragma omp simd
  for (int64_t i = done; i < count; i++) {
    cast_computed(to, (char *)out + i * to_size, from, (const char *)in + i * from_size);
  }
  return EXT_OK;
}

/* The casts that have a direct loop. An integer gives the same bits when it is cast to int8 as to
 * uint8, and likewise for the other sizes, so only the unsigned targets are listed. */
/* clang-format off */
#define FROM_INTEGER(X, from) \
  X(from, BOOL) X(from, UINT8) X(from, UINT16) X(from, UINT32) X(from, UINT64) X(from, FLOAT32) X(from, FLOAT64)
#define FROM_REAL(X, from)                                                \
  X(from, BOOL) X(from, INT8) X(from, INT16) X(from, INT32) X(from, INT64) \
  X(from, UINT8) X(from, UINT16) X(from, UINT32) X(from, UINT64)
#define BOTH_WAYS(X, a, b) X(a, b) X(b, a)
#define DIRECT_CASTS(X)                                                                  \
  FROM_INTEGER(X, INT8) FROM_INTEGER(X, INT16) FROM_INTEGER(X, INT32) FROM_INTEGER(X, INT64) \
  FROM_INTEGER(X, UINT8) FROM_INTEGER(X, UINT16) FROM_INTEGER(X, UINT32) FROM_INTEGER(X, UINT64) \
  FROM_INTEGER(X, BOOL) FROM_REAL(X, FLOAT32) FROM_REAL(X, FLOAT64)                      \
  X(INT32, FLOAT16) X(INT64, FLOAT16) X(UINT32, FLOAT16) X(UINT64, FLOAT16) X(FLOAT64, FLOAT16) \
  BOTH_WAYS(X, FLOAT32, FLOAT8_E4M3FN) BOTH_WAYS(X, FLOAT32, FLOAT8_E5M2)                \
  BOTH_WAYS(X, FLOAT32, FLOAT8_E8M0FNU)                                                  \
  BOTH_WAYS(X, FLOAT32, FLOAT64) BOTH_WAYS(X, COMPLEX64, COMPLEX128)                     \
  BOTH_WAYS(X, FLOAT32, COMPLEX64) BOTH_WAYS(X, FLOAT64, COMPLEX128)                     \
  X(COMPLEX64, BOOL) X(COMPLEX128, BOOL)
/* clang-format on */

#define DEFINE_BODY(from, to)                                                        \
  static ext_status from##_to_##to(int64_t groups, void *out, const void *const *in, \
                                   const void *context) {                            \
    (void)context;                                                                   \
    return cast_groups(EXT_##to, out, EXT_##from, in[0], groups);                    \
  }
DIRECT_CASTS(DEFINE_BODY)

#define TABLE_ENTRY(from, to) [EXT_##from][EXT_##to] = from##_to_##to,
static ext_pointwise_body *const direct[DTYPE_END][DTYPE_END] = {DIRECT_CASTS(TABLE_ENTRY)};

static ext_dtype real_part(ext_dtype dtype) {
  return dtype == EXT_COMPLEX64 ? EXT_FLOAT32 : EXT_FLOAT64;
}

/* The next dtype on the way from `from` to `to`. It loses nothing that `to` would keep. */
static ext_dtype first_step(ext_dtype from, ext_dtype to) {
  if (direct[from][to]) return to;
  if (is_complex(from)) return real_part(from);
  if (ext_is_float8_(from) || from == EXT_FLOAT8_E8M0FNU) return EXT_FLOAT32;
  if (is_complex(to)) return real_part(to);
  if (ext_is_integral_(to)) return to + (EXT_UINT8 - EXT_INT8);
  return fits_a_float(from) ? EXT_FLOAT32 : EXT_FLOAT16;
}

/* Whether a cast to `step` has written what `to` needs. */
static bool is_last_step(ext_dtype step, ext_dtype to) {
  return ext_is_integral_(step) || ext_computing_dtype(step) == ext_computing_dtype(to);
}

/* Chains direct loops, a few vectors at a time, so that the buffers between them stay in L1. */
static ext_status cast_in_steps(int64_t groups, void *out, const void *const *in,
                                const void *context) {
  enum { MOST_STEPS = 3, GROUPS = 4, BYTES = GROUPS * EXT_POINTWISE_LANES * 8 };
  _Alignas(64) char buffers[MOST_STEPS - 1][BYTES];
  const cast_pair *pair = context;
  const ext_dtype source = ext_computing_dtype(pair->from), to = pair->to;
  const int64_t from_size = dtype_table[source].size,
                to_size = dtype_table[ext_computing_dtype(to)].size;

  ext_pointwise_body *steps[MOST_STEPS];
  int last = 0;
  for (ext_dtype from = source;; last++) {
    ext_dtype step = first_step(from, to);
    if (last == MOST_STEPS || !direct[from][step])
      return ext_fail(EXT_RUNTIME_ERROR, "a cast has no loop");
    steps[last] = direct[from][step];
    if (is_last_step(step, to)) break;
    from = ext_computing_dtype(step);
  }

  for (int64_t done = 0; done < groups; done += GROUPS) {
    int64_t index = done * EXT_POINTWISE_LANES, count = ext_min(GROUPS, groups - done);
    const void *values = (const char *)in[0] + index * from_size;
    for (int i = 0; i < last; i++) {
      EXT_TRY(steps[i](count, buffers[i], &values, NULL));
      values = buffers[i];
    }
    EXT_TRY(steps[last](count, (char *)out + index * to_size, &values, NULL));
  }
  return EXT_OK;
}

cast_body_finder EXT_ISA_NAME(find_cast_body);

ext_pointwise_body *EXT_ISA_NAME(find_cast_body)(ext_dtype from, ext_dtype to) {
  from = ext_computing_dtype(from);
  if (from == ext_computing_dtype(to)) return NULL;
  ext_dtype step = first_step(from, to);
  return is_last_step(step, to) ? direct[from][step] : cast_in_steps;
}
