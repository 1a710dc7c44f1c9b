/* Adds up the rows of partial sums that a GPU's blocks leave for a weight's gradient. The general
 * sum of loop/gradient.h would take two launches for each gradient, which is a tenth of a norm's
 * time. */
#pragma once

#include <ext_tensor.h>

EXT_BEGIN_C

enum { ADD_UP_AT_ONCE = 4 };

typedef struct add_up_job {
  int64_t rows, columns;
  ext_dtype computing; /* of the partial sums */
  int count;
  struct {
    const void *partial;
    void *sums; /* dense */
    ext_dtype dtype;
  } targets[ADD_UP_AT_ONCE];
} add_up_job;

void launch_add_up(const add_up_job *job, void *stream);

EXT_END_C
