/* Starts OpenMP's threads, also where OpenMP by itself would hang or end the process. */
#pragma once

#include <stdbool.h>

/* Runs `work` on each thread of a team of `size`, or of fewer if the system has no more threads. */
void team_run(int size, void (*work)(void *context), void *context);

/* Whether this process was forked from one that had run a team. It is then most likely one of
 * many workers, which would fight for the cores if each had a team of its own. */
bool team_ran_before_fork(void);
