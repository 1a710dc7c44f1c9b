#include "tasks.h"

enum {
  TASK_BYTES = 1 << 16,  /* enough to be worth a search, and a thread */
  MAX_STRETCH = 1 << 12, /* bounds the length of a float32 sum */
  WANTED_TASKS = 128,    /* so that many threads end at about the same time */
  MIN_STRIP_BYTES = 512, /* long enough to stream */
  PREFETCH_BYTES = 4096, /* covers the time that memory takes to answer */
  WHOLE_FRACTION = 4, /* a sequence of up to a quarter of a stretch unbalances tasks but little */
  TASKS_PER_JOINER = 32, /* most have nothing to join */
};

typedef struct slot_plan {
  int64_t stretch, strips, strip_columns, longest;
  int64_t first_task, first_share;
} slot_plan;

typedef struct plan {
  const pool_job *job;
  slot_plan *slots; /* and one more, which holds the totals */
  char *shares;
  int64_t share_bytes;
  task_worker *work;
  task_joiner *join;
} plan;

/* The sequence that holds a position on the path, of those from `low` to `high`. */
static int64_t sequence_at(const pool_slot *slot, int64_t position, int64_t low, int64_t high) {
  while (high > low) {
    int64_t middle = high - (high - low) / 2;
    if (offset_at(slot, middle) + middle <= position) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

static pool_task task_of(const plan *all, int64_t number, int64_t *slot) {
  while (all->slots[*slot + 1].first_task <= number) ++*slot;
  const pool_job *job = all->job;
  const slot_plan *p = &all->slots[*slot];
  const pool_slot *s = &job->slots[*slot];
  int64_t stretch = (number - p->first_task) / p->strips, start = stretch * p->stretch;
  int64_t column = (number - p->first_task) % p->strips * p->strip_columns;
  int64_t size = (int64_t)ext_dtype_size(job->dtype), final = job->sequences - 1;
  int64_t first = sequence_at(s, start, ext_max(start - s->rows, 0), ext_min(start, final));
  int64_t last = sequence_at(s, start + p->stretch - 1, first, ext_min(first + p->stretch, final));
  int64_t columns = ext_min(p->strip_columns, s->width - column);
  int64_t share = p->first_share + 2 * stretch * s->width + column;
  return (pool_task){
      .job = job,
      .slot = s,
      .stretch = p->stretch,
      .first = first,
      .last = last,
      .start = start - first,
      .stop = ext_min(start + p->stretch - last, offset_at(s, last + 1)),
      .columns = columns,
      .size = size,
      .longest = p->longest,
      .x = s->x ? (const char *)s->x + column * size : NULL,
      .x_grad = s->x_grad ? (char *)s->x_grad + column * size : NULL,
      .y = (char *)job->y + (s->column + column) * size,
      .shares = all->shares ? all->shares + share * all->share_bytes : NULL,
      .x_step = s->stride * size,
      .x_grad_step = s->width * size,
      .y_step = job->y_width * size,
      .share_step = s->width * all->share_bytes,
      .ahead = ext_max(PREFETCH_BYTES / (columns * size), BLOCK_ROWS) * s->stride * size};
}

static ext_status work_on(int64_t begin, int64_t end, void *context) {
  const plan *all = context;
  for (int64_t number = begin, slot = 0; number < end; number++) {
    pool_task t = task_of(all, number, &slot);
    all->work(&t);
  }
  return EXT_OK;
}

static ext_status join_up(int64_t begin, int64_t end, void *context) {
  const plan *all = context;
  for (int64_t number = begin, slot = 0; number < end; number++) {
    pool_task t = task_of(all, number, &slot);
    int64_t first_row = offset_at(t.slot, t.last), end_row = offset_at(t.slot, t.last + 1);
    void *share;
    bool starts_here = first_row >= t.start;
    int64_t count = 1 + ext_ceil_div(end_row - t.stop, t.stretch);
    if (starts_here && take_rows(&t, t.last, &first_row, &end_row, &share) && share)
      all->join(&t, count);
  }
  return EXT_OK;
}

static slot_plan plan_slot(const plan *all, const pool_slot *slot, int64_t bytes) {
  int64_t size = (int64_t)ext_dtype_size(all->job->dtype), line = 64 / size;
  int64_t least = min_stretch(leaves_shares(slot) ? all->share_bytes : 0, size);
  /* Strips are narrowed only for want of tasks. */
  int64_t strip_bytes = ext_max(bytes / WANTED_TASKS / least, MIN_STRIP_BYTES);
  int64_t widest = ext_min(strip_bytes / size / line * line, MAX_COLUMNS);
  slot_plan p = {.strips = ext_ceil_div(slot->width, widest)};
  p.strip_columns = p.strips > 1 ? ext_ceil_div(slot->width, p.strips * line) * line : slot->width;
  /* A large job has longer tasks, and so fewer shares. */
  int64_t task_bytes = ext_max(bytes / WANTED_TASKS / 4, TASK_BYTES);
  p.stretch = ext_max(ext_min(task_bytes / ext_max(p.strip_columns * size, 1), MAX_STRETCH), least);
  p.longest = leaves_shares(slot) ? p.stretch / WHOLE_FRACTION : INT64_MAX;
  return p;
}

ext_status run_tasks(ext_call *call, const pool_job *job, int64_t share_bytes, task_worker *work,
                     task_joiner *join) {
  int64_t longest, tasks = 0, shares = 0, bytes = 0;
  EXT_TRY(check_offsets(job, &longest));
  slot_plan only[2];
  plan all = {job, only, NULL, share_bytes, work, join};
  if (job->slot_count > 1)
    all.slots = ext_scratch(call, (size_t)(job->slot_count + 1) * sizeof(slot_plan));
  if (!all.slots) return ext_last_status();

  for (int64_t i = 0; i < job->slot_count; i++)
    bytes += (job->slots[i].rows + job->sequences) * job->slots[i].width;
  bytes *= (int64_t)ext_dtype_size(job->dtype);
  for (int64_t i = 0; i < job->slot_count; i++) {
    slot_plan p = plan_slot(&all, &job->slots[i], bytes);
    int64_t stretches = ext_ceil_div(job->slots[i].rows + job->sequences, p.stretch);
    p.first_task = tasks;
    p.first_share = shares;
    all.slots[i] = p;
    tasks += stretches * p.strips;
    if (longest > p.longest && stretches > 1) shares += 2 * stretches * job->slots[i].width;
  }
  all.slots[job->slot_count].first_task = tasks;
  if (shares > 0) {
    all.shares = ext_scratch(call, (size_t)(shares * share_bytes));
    if (!all.shares) return ext_last_status();
  }
  int64_t grain = ext_ceil_div(tasks, ext_max(bytes / TASK_BYTES, 1));
  EXT_TRY(ext_parallel_for(tasks, grain, work_on, &all));
  return shares > 0 ? ext_parallel_for(tasks, grain * TASKS_PER_JOINER, join_up, &all) : EXT_OK;
}
