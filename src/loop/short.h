/* A CPU loop over a few elements of dense arrays, for which a plan would cost more than the work.
 */
#pragma once

#include <ext_tensor/isa.h>
#include <ext_tensor/pointwise_loop.h>

enum { SHORT_LOOP = 4096 }; /* elements; beyond this a plan takes a small part of the time */

typedef struct short_loop {
  int64_t size;
  int input_count;
  char *output;
  const void *inputs[EXT_POINTWISE_MAX_INPUTS];
  int output_bytes, input_bytes[EXT_POINTWISE_MAX_INPUTS]; /* of an element */
} short_loop;

typedef ext_status short_loop_runner(short_loop *loop, ext_pointwise_body *body,
                                     const void *context);
short_loop_runner EXT_ISA_VARIANTS(short_loop_run);
