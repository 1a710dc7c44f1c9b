/* The CPU's gather (see ext_tensor/gather.h): fills a tile's buffer with sums of tables' rows.
 *
 * The rows are scattered, so the hardware can't predict them. While this tile's are added, the next
 * tile's are prefetched, from the largest table only, and so are the ids of the tile after that. */
#include "base/cpu.h"
#include "rows/arrays.h"
#include "rows/schedule.h"

enum { STEP_VECTORS = 4 }; /* summed together, to share the cost of the loop over tables */

/* A row of the result, by its two coordinates. */
typedef struct position {
  int64_t outer, inner;
} position;

static position position_of(const ext_gather *gather, int64_t number) {
  number = ext_min(number, gather->outer_size * gather->inner_size - 1);
  return (position){number / gather->inner_size, number % gather->inner_size};
}

/* Goes to the next row, but never past the last. */
static void advance(const ext_gather *gather, position *at) {
  if (at->inner + 1 < gather->inner_size) {
    at->inner++;
  } else if (at->outer + 1 < gather->outer_size) {
    *at = (position){at->outer + 1, 0};
  }
}

/* Prefetches the ids of the `rows` rows from `at` on, on the guess that they are contiguous. */
EXT_INLINE void prefetch_ids(const ext_gather *gather, position at, int rows) {
  for (const ext_gather_table *t = gather->tables; t < gather->tables + gather->count; t++) {
    const int64_t size = t->ids_dtype == EXT_INT64 ? 8 : 4;
    const char *first =
        (const char *)t->ids + (at.outer * t->outer_stride + at.inner * t->inner_stride) * size;
    for (int64_t byte = 0; byte < rows * size + CACHE_LINE; byte += CACHE_LINE)
      __builtin_prefetch(first + byte);
  }
}

/* Where a table's row starts. A bad id gives row 0, which may not exist, and is only to be
 * prefetched. */
EXT_INLINE const char *row_at(const ext_gather_table *table, int64_t id, int64_t size) {
  return (const char *)table->data +
         (ext_gather_has_row(table, id) ? id : 0) * table->row_stride * size;
}

/* Sets some vectors of `out`, from column `c` on, to the sum of `rows`, which has one for each
 * table. */
EXT_INLINE void add_floats(ext_dtype dtype, float *out, const char *const *rows, int tables,
                           int64_t c, int vectors, int64_t lanes) {
  ext_f32v sums[STEP_VECTORS];
  for (int64_t v = 0; v < vectors; v++)
    sums[v] = ext_f32v_load(rows[0], dtype, c + v * EXT_F32_LANES, lanes);
  for (int k = 1; k < tables; k++) {
    for (int64_t v = 0; v < vectors; v++)
      sums[v] += ext_f32v_load(rows[k], dtype, c + v * EXT_F32_LANES, lanes);
  }
  for (int64_t v = 0; v < vectors; v++)
    ext_f32v_store(out, EXT_FLOAT32, c + v * EXT_F32_LANES, EXT_F32_LANES, sums[v]);
}

/* Sums whole rows, and prefetches the row `ahead` at the same pace. */
EXT_INLINE ext_status add_float_rows(ext_dtype dtype, float *out, const char *const *rows,
                                     int tables, const char *ahead, int64_t columns) {
  const int64_t step = STEP_VECTORS * (int64_t)EXT_F32_LANES, size = dtype == EXT_FLOAT32 ? 4 : 2;
  int64_t c = 0;
  for (; c + step <= columns; c += step) {
    for (int64_t byte = 0; byte < step * size; byte += CACHE_LINE)
      __builtin_prefetch(ahead + c * size + byte);
    add_floats(dtype, out, rows, tables, c, STEP_VECTORS, EXT_F32_LANES);
  }
  for (; c < columns; c += EXT_F32_LANES) {
    __builtin_prefetch(ahead + c * size);
    add_floats(dtype, out, rows, tables, c, 1, columns - c);
  }
  return EXT_OK;
}

static void add_double_rows(double *out, const char *const *rows, int tables, const char *ahead,
                            int64_t columns) {
  for (int64_t c = 0; c < columns; c += EXT_F64_LANES) {
    __builtin_prefetch(ahead + c * (int64_t)sizeof(double));
    ext_f64v sum = ext_f64v_load(rows[0], EXT_FLOAT64, c, columns - c);
    for (int k = 1; k < tables; k++) sum += ext_f64v_load(rows[k], EXT_FLOAT64, c, columns - c);
    memcpy(out + c, &sum, sizeof sum);
  }
}

/* Finds the largest table's rows for the next tile. It prefetches both ends of each at once, so
 * that their TLB misses overlap. */
static void find_next_tile(const ext_gather *gather, int64_t first_row, int rows,
                           int64_t first_column, int64_t columns, const char **found) {
  const int64_t size = (int64_t)ext_dtype_size(gather->dtype);
  const ext_gather_table *largest = &gather->tables[gather->largest];
  prefetch_ids(gather, position_of(gather, first_row + rows), rows);
  position at = position_of(gather, first_row);
  for (int r = 0; r < rows; r++, advance(gather, &at))
    found[r] =
        row_at(largest, ext_gather_id(largest, at.outer, at.inner), size) + first_column * size;
  for (int r = 0; r < rows; r++) {
    __builtin_prefetch(found[r]);
    __builtin_prefetch(found[r] + columns * size - 1);
  }
}

ext_status row_gather(const ext_gather *gather, row_matrix out, int64_t first_row, int rows,
                      int64_t first_column, int64_t columns) {
  const int64_t size = (int64_t)ext_dtype_size(gather->dtype);
  const char *ahead[MAX_TILE_ROWS];
  find_next_tile(gather, first_row + rows, rows, first_column, columns, ahead);
  position at = position_of(gather, first_row);
  for (int64_t r = 0; r < rows; r++, advance(gather, &at)) {
    const char *picked[EXT_GATHER_MAX_TABLES];
    int k = 0;
    do {
      const int64_t id = ext_gather_id(&gather->tables[k], at.outer, at.inner);
      if (!ext_gather_has_row(&gather->tables[k], id))
        return row_describe_bad_id(ext_gather_bad_id_(gather, k, at.outer, at.inner));
      picked[k] = row_at(&gather->tables[k], id, size) + first_column * size;
    } while (++k < gather->count);
    if (gather->dtype == EXT_FLOAT64) {
      add_double_rows((double *)out.data + r * out.pitch, picked, k, ahead[r], columns);
    } else {
      EXT_TRY(EXT_DISPATCH_FLOAT(gather->dtype, add_float_rows, (float *)out.data + r * out.pitch,
                                 picked, k, ahead[r], columns));
    }
  }
  return EXT_OK;
}
