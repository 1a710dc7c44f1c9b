/* The second step of a sum over rows on a GPU, as for a weight's gradient. Each block of the row
 * kernel has left one row of partial sums, and this adds those up, column by column.
 *
 * The general sum of loop/gradient.h would take two launches for each gradient, which is a tenth of
 * a norm's time. This takes one launch for up to four. */
#pragma once

#include <ext_tensor.h>

EXT_BEGIN_C

enum { COLUMN_SUMS_MAX_TARGETS = 4 };

/* Some outputs whose partial sums are each a dense `[rows, columns]`. */
typedef struct column_sums_params {
  int64_t rows, columns;
  ext_dtype computing; /* of the partial sums */
  int count;           /* of the targets */
  struct {
    const void *partial;
    void *sums; /* a dense `[columns]`, of `dtype` */
    ext_dtype dtype;
  } targets[COLUMN_SUMS_MAX_TARGETS];
} column_sums_params;

void launch_column_sums(const column_sums_params *params, void *stream);

EXT_END_C
