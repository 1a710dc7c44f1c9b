/* One thread's walk through a CPU loop. Like its users, this is compiled for each instruction set.
 */
#pragma once

#include "loop/track.h"

typedef struct walker {
  const loop_work *work;
  track *tracks; /* one for each operand */
  int input_count;
  loop_pace pace;

  /* If set, the first output's values go here, and not to its operand. It moves on past them, and
   * up to LANES more may be written. */
  char *terms;
  int64_t term_size;

  int64_t skip; /* elements from the end of this walk to the next, for prefetching */
} walker;

#define walker_open EXT_ISA_NAME(walker_open)
#define walker_step EXT_ISA_NAME(walker_step)

walker walker_open(const loop_plan *plan, const loop_work *work, track *tracks);

/* Runs whole groups of LANES from `*index`, and moves that on, until it reaches `wanted`. It stops
 * at `end`. */
ext_status walker_step(walker *w, int64_t *index, int64_t wanted, int64_t end);
