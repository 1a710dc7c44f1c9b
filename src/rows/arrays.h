/* Operations on the arrays of a CPU tile, which happen between stages: converting, filling and
 * reducing. Each is compiled once for each instruction set. */
#pragma once

#include <ext_tensor/isa.h>
#include <ext_tensor/simd.h>

#include "rows/rows.h"

#define row_convert EXT_ISA_NAME(row_convert)
#define row_convert_rows EXT_ISA_NAME(row_convert_rows)
#define row_broadcast EXT_ISA_NAME(row_broadcast)
#define row_fill_uniform EXT_ISA_NAME(row_fill_uniform)
#define row_add EXT_ISA_NAME(row_add)
#define row_gather EXT_ISA_NAME(row_gather)
#define row_reduce EXT_ISA_NAME(row_reduce)
#define row_merge EXT_ISA_NAME(row_merge)

/* The columns that a pass takes in each step. */
enum { ROW_LANES = EXT_ROW_LANES_(EXT_VECTOR_BYTES) };

/* ---- arrays_cpu.c ---- */

/* Casts `count` neighbouring elements, and touches no others. */
void row_convert(ext_dtype to, void *out, ext_dtype from, const void *in, int64_t count);

/* Some rows of one dtype, in a tensor or in a buffer. */
typedef struct row_matrix {
  void *data;
  ext_dtype dtype;
  int64_t pitch;  /* from row to row, in elements */
  bool is_padded; /* to ROW_LANES, so that zeros may be written after a row */
} row_matrix;

/* Casts the first `count` elements of several rows. */
void row_convert_rows(row_matrix out, row_matrix in, int rows, int64_t count);

/* Sets `count` elements, of a dtype that stages see, to one element of any dtype. */
void row_broadcast(ext_dtype to, void *out, ext_dtype from, const void *element, int64_t count);

/* Sets `count` elements to ext_uniform of the indices `first`, `first + step` and so on. */
void row_fill_uniform(ext_dtype to, void *out, uint64_t seed, int stream, int64_t first,
                      int64_t step, int count);

/* Adds `rows` rows of terms, which are `pitch` apart, to one row of sums. */
void row_add(ext_dtype dtype, void *sums, const void *terms, int rows, int pitch, int count);

/* ---- gather_cpu.c ---- */

/* Gathers some columns of consecutive rows. `out` is padded, and of the gather's computing type. It
 * fails on a bad id. */
ext_status row_gather(const ext_gather *gather, row_matrix out, int64_t first_row, int rows,
                      int64_t first_column, int64_t columns);

/* ---- reduce_cpu.c ---- */

/* A reduction's partial result. `extra` is the column of an argmax, or the sum of a logsumexp; see
 * ext_row_role. */
typedef struct row_partial {
  ext_row_number value, extra;
} row_partial;

/* Reduces the first `count` terms of each row, of which the first is at `first_column`. It writes
 * over the terms and their padding. */
void row_reduce(ext_row_role role, ext_dtype dtype, void *terms, int rows, int pitch, int count,
                int64_t first_column, row_partial *results);

/* Merges `later`, whose columns come after those of `result`, into that. */
void row_merge(ext_row_role role, bool is_integer, row_partial *result, row_partial later);
