/* The buffered loop as an iterator that can stop and go on, which the sums of gradients need. Only
 * *_cpu.c files include this, so each instruction set has its own copy. */
#pragma once

#include "loop/cursor.h"

/* One thread's state in the loop. */
typedef struct loop_iterator {
  const cpu_work *work;
  operand_cursor *cursors; /* one for each operand, in the plan's order */
  int input_count;
  step_lengths lengths;

  /* If set, the first output's values go to this array, and not to its operand. The pointer
   * advances past them. Up to a group of padding may be written beyond. */
  char *terms;
  int64_t term_size; /* in bytes */

  /* The elements between this call's `end` and the next call's start, so that prefetching can jump
   * there. */
  int64_t skip;
} loop_iterator;

#define iterator_open EXT_ISA_NAME(iterator_open)
#define iterator_advance EXT_ISA_NAME(iterator_advance)

/* `cursors` is the caller's memory, with room for one for each operand. */
loop_iterator iterator_open(const loop_plan *plan, const cpu_work *work, operand_cursor *cursors);

/* Runs the loop from `*index`, and advances that until it is at least `wanted`. It works in whole
 * groups where it can, so it may pass `wanted`, but it never passes `end`. */
ext_status iterator_advance(loop_iterator *iterator, int64_t *index, int64_t wanted, int64_t end);
