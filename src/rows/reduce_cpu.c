/* Reduces a tile's rows of terms. Tiles are then merged in double, so that long sums stay exact. */
#include <ext_tensor/rows_math.h>
#include <ext_tensor/simd.h>
#include <float.h>

#include "rows/arrays.h"

#define FUSES (EXT_VECTOR_BYTES > 16)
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

void row_reduce(ext_row_role role, ext_dtype dtype, void *terms, int rows, int pitch, int count,
                int64_t first_column, row_total *totals) {
  if (dtype == EXT_FLOAT32) {
    reduce_float(role, terms, rows, pitch, count, first_column, totals);
  } else if (dtype == EXT_FLOAT64) {
    reduce_double(role, terms, rows, pitch, count, first_column, totals);
  } else {
    reduce_int64_t(role, terms, rows, pitch, count, first_column, totals);
  }
}

/* Of equals the earlier stays, and a NaN beats any number. */
static bool beats(ext_row_role role, bool is_integer, ext_row_number later,
                  ext_row_number earlier) {
  if (is_integer)
    return role == EXT_ROW_MIN ? later.integer < earlier.integer : later.integer > earlier.integer;
  double a = later.floating, b = earlier.floating;
  return !isnan(b) && (isnan(a) || (role == EXT_ROW_MIN ? a < b : a > b));
}

void row_merge(ext_row_role role, bool is_integer, row_total *total, row_total later) {
  if (role == EXT_ROW_SUM && is_integer) {
    total->value.integer = ext_add(total->value.integer, later.value.integer);
  } else if (role == EXT_ROW_SUM) {
    total->value.floating += later.value.floating;
  } else if (role == EXT_ROW_LOGSUMEXP) {
    bool is_larger = later.value.floating > total->value.floating;
    row_total low = is_larger ? *total : later;
    if (is_larger) *total = later;
    total->extra.floating += low.extra.floating * exp(low.value.floating - total->value.floating);
  } else if (beats(role, is_integer, later.value, total->value)) {
    *total = later;
  }
}
