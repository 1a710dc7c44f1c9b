/* Work is cut by rows, not by sequences, so skewed lengths still share evenly among threads.
 *
 * Lay a slot out as a path on which sequence s takes its rows and then one more step, so that it
 * starts at offsets[s] + s. A task is a fixed stretch of that path. It pools the short sequences
 * that start in its stretch, and its share of the long ones that cross it. A second pass adds the
 * shares in order. Where the cuts fall depends on the shapes alone, and so do the result's bits. */
#include <ext_tensor/simd.h>

#include "pool.h"

enum {
  BLOCK_ROWS = 16,     /* reduced in registers before they meet the running result */
  STRIP_VECTORS = 4,   /* independent, and whole cache lines */
  TILE_COLUMNS = 2048, /* so that the running result stays in the L1 cache */
  MIN_STRETCH = 512,   /* keeps the shares under 1% of the input */
  MAX_STRETCH = 4096,  /* bounds the length of a float32 sum */
  STRETCH_BYTES = 1 << 16,
  PREFETCH_BYTES = 4096,
};

typedef struct slot_plan {
  int64_t stretch, tiles;
  int64_t first_task; /* a slot has a task for each stretch and tile of columns */
  int64_t
      first_share; /* each stretch has two rows: for a sequence it continues, and one it starts */
} slot_plan;

typedef struct pool_plan {
  const pool_job *job;
  slot_plan *slots; /* and one more, which holds the totals */
  void *shares;
} pool_plan;

typedef struct task {
  const pool_job *job;
  const pool_slot *slot;
  int64_t stretch, start; /* on the path */
  int64_t column, columns;
  void *shares;
  int64_t share; /* index of this task's first share */
} task;

static int64_t path_position(const pool_slot *slot, int64_t sequence) {
  return offset_at(slot, sequence) + sequence;
}

/* The sequence that holds a position on the path. */
static int64_t sequence_at(const task *t, int64_t position) {
  int64_t low = 0, high = t->job->sequences;
  while (high - low > 1) {
    int64_t middle = low + (high - low) / 2;
    *(path_position(t->slot, middle) <= position ? &low : &high) = middle;
  }
  return low;
}

static bool is_long(const task *t, int64_t length) {
  return length > t->stretch && t->slot->type < POOL_FIRST;
}

#define real float
#define vector ext_f32v
#define REAL_DTYPE EXT_FLOAT32
#include "pool_cpu.inc"

#define real double
#define vector ext_f64v
#define REAL_DTYPE EXT_FLOAT64
#include "pool_cpu.inc"

static task task_of(const pool_plan *plan, int64_t number, int64_t *slot) {
  while (plan->slots[*slot + 1].first_task <= number) ++*slot;
  const slot_plan *p = &plan->slots[*slot];
  task t = {.job = plan->job,
            .slot = &plan->job->slots[*slot],
            .stretch = p->stretch,
            .shares = plan->shares};
  int64_t stretch_number = (number - p->first_task) / p->tiles;
  t.start = stretch_number * p->stretch;
  t.column = (number - p->first_task) % p->tiles * TILE_COLUMNS;
  t.columns = ext_min(TILE_COLUMNS, t.slot->width - t.column);
  t.share = p->first_share + 2 * stretch_number * t.slot->width + t.column;
  return t;
}

static ext_status pool_tasks(int64_t begin, int64_t end, void *context) {
  for (int64_t number = begin, slot = 0; number < end; number++) {
    task t = task_of(context, number, &slot);
    switch (t.job->dtype) {
      case EXT_FLOAT16: pool_task_float(EXT_FLOAT16, &t); break;
      case EXT_BFLOAT16: pool_task_float(EXT_BFLOAT16, &t); break;
      case EXT_FLOAT32: pool_task_float(EXT_FLOAT32, &t); break;
      default: pool_task_double(EXT_FLOAT64, &t);
    }
  }
  return EXT_OK;
}

static ext_status join_tasks(int64_t begin, int64_t end, void *context) {
  for (int64_t number = begin, slot = 0; number < end; number++) {
    task t = task_of(context, number, &slot);
    (t.job->dtype == EXT_FLOAT64 ? join_shares_double : join_shares_float)(&t);
  }
  return EXT_OK;
}

pool_kernel EXT_ISA_NAME(pool_cpu);

ext_status EXT_ISA_NAME(pool_cpu)(ext_call *call, const pool_job *job) {
  pool_plan plan = {job, ext_scratch(call, (size_t)(job->slot_count + 1) * sizeof(slot_plan)),
                    NULL};
  if (!plan.slots) return EXT_OUT_OF_MEMORY;
  int64_t tasks = 0, shares = 0, bytes = 0, size = (int64_t)ext_dtype_size(job->dtype);
  for (int64_t i = 0; i < job->slot_count; i++) {
    int64_t longest, width = job->slots[i].width, steps = job->slots[i].rows + job->sequences;
    EXT_TRY(check_offsets(&job->slots[i], job->is_concat ? i : -1, job->sequences, &longest));
    int64_t stretch =
        ext_min(ext_max(STRETCH_BYTES / ext_max(width * size, 1), MIN_STRETCH), MAX_STRETCH);
    plan.slots[i] = (slot_plan){stretch, ext_ceil_div(width, TILE_COLUMNS), tasks, shares};
    tasks += ext_ceil_div(steps, stretch) * plan.slots[i].tiles;
    if (longest > stretch) shares += 2 * ext_ceil_div(steps, stretch) * width;
    bytes += steps * width * size;
  }
  plan.slots[job->slot_count].first_task = tasks;
  if (shares > 0) {
    plan.shares =
        ext_scratch(call, (size_t)shares * ext_dtype_size(ext_computing_dtype(job->dtype)));
    if (!plan.shares) return EXT_OUT_OF_MEMORY;
  }
  int64_t grain = ext_ceil_div(tasks, ext_max(bytes / STRETCH_BYTES, 1));
  EXT_TRY(ext_parallel_for(tasks, grain, pool_tasks, &plan));
  /* Joining reads a 256th of what pooling did, or less. */
  return shares > 0 ? ext_parallel_for(tasks, grain * (MIN_STRETCH / 2), join_tasks, &plan)
                    : EXT_OK;
}
