/* Fault injection: makes a call again and again, each time with another of its steps failing. A
 * step is one allocation or one CUDA call. */
#pragma once

#include "../op_cases.h"
#include "injector.h"

/* Makes some public calls, and releases all that it made but its results, which are NULL at first.
 * Those are up to MAX_CASE_OUTPUTS, and are left NULL on failure. */
typedef ext_status attempt(const void *context, ext_tensor **results);

/* Each time, the call must give an error that names its cause, or else the right results. It must
 * leak nothing, give back what it borrowed once, restore the current GPU, and leave the library fit
 * for the next call. */
void fail_each_step(attempt *run, const void *context);

/* Memory that an attempt lends to the library. */
ext_memory lend(const void *data);

/* Ends an attempt whose one result is `made`. */
ext_status give(ext_tensor **results, ext_tensor *made);

/* Ends one whose result is `written`, if `status` allows. */
ext_status give_if(ext_status status, ext_tensor **results, ext_tensor *written);
