/* A short cut for small calls on the CPU. When every operand is a dense array that a body can take
 * as it is, and there are few elements, making a plan would cost more than the work. */
#pragma once

#include <ext_tensor/isa.h>
#include <ext_tensor/pointwise_loop.h>

/* The most elements for the short cut. Beyond this, a plan takes a small part of the time. */
enum { DENSE_LOOP_MAX = 4096 };

typedef struct dense_loop {
  int64_t size;
  int input_count;
  char *output;
  const void *inputs[EXT_POINTWISE_MAX_INPUTS];
  int output_bytes, input_bytes[EXT_POINTWISE_MAX_INPUTS]; /* of an element */
} dense_loop;

/* Runs `body` on this thread. It may overwrite `loop->inputs`. */
typedef ext_status dense_loop_runner(dense_loop *loop, ext_pointwise_body *body,
                                     const void *context);
dense_loop_runner EXT_ISA_VARIANTS(dense_loop_run);
