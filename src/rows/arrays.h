/* What the CPU does to the arrays of a tile, between stages. Each instruction set has its own. */
#pragma once

#include <ext_tensor/isa.h>
#include <ext_tensor/simd.h>

#include "rows/rows.h"

#define row_convert EXT_ISA_NAME(row_convert)
#define row_convert_rows EXT_ISA_NAME(row_convert_rows)
#define row_spread EXT_ISA_NAME(row_spread)
#define row_draw EXT_ISA_NAME(row_draw)
#define row_add EXT_ISA_NAME(row_add)
#define row_gather EXT_ISA_NAME(row_gather)
#define row_reduce EXT_ISA_NAME(row_reduce)
#define row_merge EXT_ISA_NAME(row_merge)

enum { ROW_LANES = EXT_ROW_LANES_(EXT_VECTOR_BYTES) };

/* ---- arrays_cpu.c ---- */

/* Casts `count` neighbouring elements, and touches no others. */
void row_convert(ext_dtype to, void *out, ext_dtype from, const void *in, int64_t count);

typedef struct row_block {
  void *data;
  ext_dtype dtype;
  int64_t pitch;  /* from row to row, in elements */
  bool is_padded; /* to ROW_LANES, so that zeros may be written after a row */
} row_block;

/* The same for several rows. */
void row_convert_rows(row_block out, row_block in, int rows, int64_t count);

/* Sets `count` elements of a computing type to one that has any dtype. */
void row_spread(ext_dtype to, void *out, ext_dtype from, const void *element, int64_t count);

/* ext_uniform of the indices `first`, `first + step` and so on. */
void row_draw(ext_dtype to, void *out, uint64_t seed, int stream, int64_t first, int64_t step,
              int count);

/* Adds `rows` rows of terms, which are `pitch` apart, to one row of sums. */
void row_add(ext_dtype dtype, void *sums, const void *terms, int rows, int pitch, int count);

/* ---- gather_cpu.c ---- */

/* Some columns of a gather's neighbouring rows. `out` is padded, and of its computing type. */
ext_status row_gather(const ext_gather *gather, row_block out, int64_t first_row, int rows,
                      int64_t first_column, int64_t columns);

/* ---- reduce_cpu.c ---- */

/* A reduction so far: what its value gets, and what the next value does; see ext_row_role. */
typedef struct row_total {
  ext_row_number value, extra;
} row_total;

/* Reduces the first `count` terms of each row, of which the first is at `first_column`. It writes
 * over the terms and their padding. */
void row_reduce(ext_row_role role, ext_dtype dtype, void *terms, int rows, int pitch, int count,
                int64_t first_column, row_total *totals);

/* `later` is of columns that come after those of `total`. */
void row_merge(ext_row_role role, bool is_integer, row_total *total, row_total later);
