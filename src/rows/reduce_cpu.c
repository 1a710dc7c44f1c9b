/* The reductions along a row that a pass does not do itself: all but sums of reals. Each reduces a
 * tile's buffer of terms. Tiles are then merged in double, so that long rows lose no digits. */
#include <ext_tensor/rows_math.h>
#include <ext_tensor/simd.h>
#include <float.h>

#include "rows/arrays.h"

/* Whether this instruction set has a fused multiply-add. */
#define FUSES (EXT_VECTOR_BYTES > 16)
/* For each lane, `mask ? a : b`. */
#define SELECT(mask, a, b) \
  ((__typeof__(a))(((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b))))

#define term float
#define field floating
#define PLUS(a, b) ((a) + (b))
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY
#define LARGEST_FINITE FLT_MAX
#include "rows/reduce_cpu.inc"

#define term double
#define field floating
#define PLUS(a, b) ((a) + (b))
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY
#define LARGEST_FINITE DBL_MAX
#include "rows/reduce_cpu.inc"

#define term int64_t
#define field integer
#define UNSIGNED(a) ((uint64_t __attribute__((vector_size(sizeof(a)))))(a))
#define PLUS(a, b) ((__typeof__(a))(UNSIGNED(a) + UNSIGNED(b)))
#define LOWEST INT64_MIN
#define HIGHEST INT64_MAX
#include "rows/reduce_cpu.inc"

/* For each lane, `a` if it is larger, and else `b`. So only a NaN in `b` is kept. */
EXT_INLINE ext_f32v larger(ext_f32v a, ext_f32v b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return SELECT(a > b, a, b);
#endif
}

/* exp(x) for x <= 0. It clamps x to -87, as exp(-87) is lost in a sum that has exp(0) in it. With
 * no overflow or underflow to handle, it takes half the instructions of ext_exp. */
EXT_INLINE ext_f32v exp_of_negative(ext_f32v x) {
  x = larger((ext_f32v){0} - 87, x);
  ext_f32v powers;
#pragma omp simd
  for (int i = 0; i < EXT_F32_LANES; i++) {
    const ext_exp_parts_ parts = ext_split_exp_(x[i], x[i], FUSES);
    const float scale = ext_float_from_bits((parts.exponent - 127) << 23);
    powers[i] = ext_multiply_add_(parts.rest, scale, scale, FUSES);
  }
  return powers;
}

/* It may miss a NaN, but sum_of_powers then gives NaN. */
EXT_INLINE float largest_of(const ext_f32v *next, const ext_f32v *end) {
  ext_f32v a = (ext_f32v){0} - INFINITY, b = a;
  for (; end - next >= 2; next += 2) a = larger(next[0], a), b = larger(next[1], b);
  return fold_lanes_float(EXT_ROW_MAX, larger(next < end ? *next : a, larger(a, b)));
}

/* The sum of exp(term - largest). */
EXT_INLINE float sum_of_powers(const ext_f32v *next, const ext_f32v *end, float largest) {
  ext_f32v a = {0}, b = a;
  for (; end - next >= 2; next += 2) {
    a += exp_of_negative(next[0] - largest);
    b += exp_of_negative(next[1] - largest);
  }
  if (next < end) a += exp_of_negative(*next - largest);
  return fold_lanes_float(EXT_ROW_SUM, a + b);
}

/* A logsumexp is most of the time of an op that has one, so the usual kind, whose largest term is
 * finite, has loops of its own. All rows' largest terms come first, so that the processor can work
 * on several narrow rows at once. */
static void logsumexp_of_floats(float *terms, int rows, int64_t pitch, int count,
                                row_partial *results) {
  const int vectors = (count + EXT_F32_LANES - 1) / EXT_F32_LANES;
  for (int r = 0; r < rows; r++) {
    const ext_f32v *row = (const ext_f32v *)(terms + r * pitch);
    pad_float(terms + r * pitch, count, -INFINITY);
    results[r].value.floating = largest_of(row, row + vectors);
  }
  for (int r = 0; r < rows; r++) {
    const ext_f32v *row = (const ext_f32v *)(terms + r * pitch);
    const float largest = (float)results[r].value.floating;
    if (isfinite(largest)) {
      results[r].extra.floating = sum_of_powers(row, row + vectors, largest);
    } else {
      reduce_float(EXT_ROW_LOGSUMEXP, terms + r * pitch, 1, 0, count, 0, &results[r]);
    }
  }
}

void row_reduce(ext_row_role role, ext_dtype dtype, void *terms, int rows, int pitch, int count,
                int64_t first_column, row_partial *results) {
  if (dtype == EXT_FLOAT32 && role == EXT_ROW_LOGSUMEXP) {
    logsumexp_of_floats(terms, rows, pitch, count, results);
  } else if (dtype == EXT_FLOAT32) {
    reduce_float(role, terms, rows, pitch, count, first_column, results);
  } else if (dtype == EXT_FLOAT64) {
    reduce_double(role, terms, rows, pitch, count, first_column, results);
  } else {
    reduce_int64_t(role, terms, rows, pitch, count, first_column, results);
  }
}

/* Whether a later extreme replaces an earlier one. Of equals the earlier stays, and a NaN replaces
 * any number. */
static bool replaces(ext_row_role role, bool is_integer, ext_row_number later,
                     ext_row_number earlier) {
  if (is_integer)
    return role == EXT_ROW_MIN ? later.integer < earlier.integer : later.integer > earlier.integer;
  double a = later.floating, b = earlier.floating;
  return !isnan(b) && (isnan(a) || (role == EXT_ROW_MIN ? a < b : a > b));
}

void row_merge(ext_row_role role, bool is_integer, row_partial *result, row_partial later) {
  if (role == EXT_ROW_SUM && is_integer) {
    result->value.integer = ext_add(result->value.integer, later.value.integer);
  } else if (role == EXT_ROW_SUM) {
    result->value.floating += later.value.floating;
  } else if (role == EXT_ROW_LOGSUMEXP) {
    bool is_larger = later.value.floating > result->value.floating;
    row_partial low = is_larger ? *result : later;
    if (is_larger) *result = later;
    result->extra.floating += low.extra.floating * exp(low.value.floating - result->value.floating);
  } else if (replaces(role, is_integer, later.value, result->value)) {
    *result = later;
  }
}
