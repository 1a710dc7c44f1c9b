#include "tasks.h"
enum {
  TASK_BYTES = 1 << 16,        /* enough to be worth a search, and a thread */
  MAX_PARTITION = 1 << 16,     /* a float32 holds any row's place in it */
  MAX_SUM_PARTITION = 1 << 12, /* bounds the length of a float32 sum */
  WANTED_TASKS = 128,          /* so that many threads end at about the same time */
  MIN_STRIP_BYTES = 512,       /* long enough to stream */
  PREFETCH_BYTES = 4096,       /* covers the time that memory takes to answer */
  LOOKUP_BYTES = 12 << 10, /* the same for rows that are looked up, which each miss the TLB too */
  MAX_LOOKUPS_AHEAD = 64,  /* more narrow rows than this gain nothing */
  TASKS_PER_JOINER = 32,   /* most have nothing to join */
  ROUND_BYTES = 1 << 18,   /* of y: stay in the L2 cache until every slot has come by */
  WANTED_ROUNDS = 16,      /* so that each of many threads has rows of y to itself */
  ROUND_SEQUENCES = 8,     /* fewer would not pay for a search */
};

typedef struct slot_plan {
  int64_t partition, partitions, strips, strip_columns;
  int64_t first_task, tasks; /* in each round */
  int64_t first_partial;
} slot_plan;

/* A concat's tasks come in rounds, each with a part of every slot. So a thread passes its rows of y
 * for one slot after another, and their cache lines stay with it. */
typedef struct plan {
  const pool_job *job;
  slot_plan *slots;
  int64_t bytes, longest, rounds, round_tasks;
  char *partials;
  int64_t partial_bytes;
  task_worker *work;
  task_joiner *join;
  bool is_joining;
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

static pool_task task_of(const plan *all, int64_t slot, int64_t number) {
  const pool_job *job = all->job;
  const slot_plan *p = &all->slots[slot];
  const pool_slot *s = &job->slots[slot];
  int64_t partition = number / p->strips, start = partition * p->partition;
  int64_t column = number % p->strips * p->strip_columns;
  int64_t size = (int64_t)ext_dtype_size(job->dtype), final = job->sequences - 1;
  int64_t first = sequence_at(s, start, ext_max(start - s->rows, 0), ext_min(start, final));
  int64_t last =
      sequence_at(s, start + p->partition - 1, first, ext_min(first + p->partition, final));
  int64_t columns = ext_min(p->strip_columns, s->width - column);
  int64_t partial = p->first_partial + 2 * partition * s->width + column;
  return (pool_task){
      .job = job,
      .slot = s,
      .partition = p->partition,
      .first = first,
      .last = last,
      .start = start - first,
      .stop = ext_min(start + p->partition - last, offset_at(s, last + 1)),
      .columns = columns,
      .size = size,
      .longest = all->longest,
      .x = s->x ? (const char *)s->x + column * size : NULL,
      .x_grad = s->x_grad ? (char *)s->x_grad + column * size : NULL,
      .y = (char *)job->y + (s->column + column) * size,
      .partials = all->partials ? all->partials + partial * all->partial_bytes : NULL,
      .x_step = s->stride * size,
      .x_grad_step = s->width * size,
      .y_step = job->y_width * size,
      .partial_step = s->width * all->partial_bytes,
      .rows_ahead =
          s->ids ? ext_min(ext_max(LOOKUP_BYTES / (columns * size), BLOCK_ROWS), MAX_LOOKUPS_AHEAD)
                 : ext_max(PREFETCH_BYTES / (columns * size), BLOCK_ROWS)};
}

static void join_task(const plan *all, const pool_task *t) {
  int64_t begin = offset_at(t->slot, t->last), end = offset_at(t->slot, t->last + 1);
  if (begin >= t->start && end > t->stop && is_long(t->slot, t->partition, end - begin))
    all->join(t, 1 + ext_ceil_div(end - t->stop, t->partition));
}

static ext_status run_range(int64_t begin, int64_t end, void *context) {
  const plan *all = context;
  for (int64_t item = begin, slot = 0; item < end; item++) {
    int64_t round = item / all->round_tasks, place = item % all->round_tasks;
    if (place == 0) slot = 0;
    while (place >= all->slots[slot].first_task + all->slots[slot].tasks) slot++;
    const slot_plan *p = &all->slots[slot];
    int64_t number = round * p->tasks + place - p->first_task;
    if (number >= p->partitions * p->strips) continue;
    pool_task t = task_of(all, slot, number);
    all->is_joining ? join_task(all, &t) : all->work(&t);
  }
  return EXT_OK;
}

static int64_t rounds_of(const pool_job *job, int64_t bytes) {
  if (job->slot_count == 1) return 1;
  int64_t y_bytes = job->sequences * job->y_width * (int64_t)ext_dtype_size(job->dtype);
  int64_t most = ext_min(job->sequences / ROUND_SEQUENCES, bytes / TASK_BYTES);
  return ext_max(ext_min(ext_max(y_bytes / ROUND_BYTES, WANTED_ROUNDS), most), 1);
}

static slot_plan plan_slot(const plan *all, const pool_slot *slot) {
  int64_t size = (int64_t)ext_dtype_size(all->job->dtype), line = 64 / size;
  int64_t steps = slot->rows + all->job->sequences;
  /* A partition is long enough for its partials, or so long that it leaves none. */
  int64_t least = min_partition(slot, all->partial_bytes, size);
  least = ext_min(least, WHOLE_FRACTION * ext_max(all->longest, 1));
  /* Strips are narrowed only for want of tasks. */
  int64_t strip_bytes = ext_max(all->bytes / WANTED_TASKS / least, MIN_STRIP_BYTES);
  int64_t widest = ext_min(strip_bytes / size / line * line, MAX_COLUMNS);
  slot_plan p = {.strips = ext_ceil_div(slot->width, widest)};
  p.strip_columns = p.strips > 1 ? ext_ceil_div(slot->width, p.strips * line) * line : slot->width;
  /* A large job has longer tasks, and so fewer partials. */
  int64_t task_bytes = ext_max(all->bytes / WANTED_TASKS / (slot->ids ? 1 : 4), TASK_BYTES);
  int64_t most = slot->x_grad || has_winners(slot->type) ? MAX_PARTITION : MAX_SUM_PARTITION;
  int64_t wanted = ext_min(task_bytes / ext_max(p.strip_columns * size, 1), most);
  int64_t per_round = ext_max(ext_ceil_div(steps, wanted * all->rounds), 1);
  p.partition = ext_max(ext_ceil_div(steps, per_round * all->rounds), least);
  p.partitions = ext_ceil_div(steps, p.partition);
  p.tasks = ext_ceil_div(p.partitions, all->rounds) * p.strips;
  return p;
}

ext_status run_tasks(ext_call *call, const pool_job *job, int64_t partial_bytes, task_worker *work,
                     task_joiner *join) {
  slot_plan only;
  plan all = {
      .job = job, .slots = &only, .partial_bytes = partial_bytes, .work = work, .join = join};
  EXT_TRY(check_slots(job, &all.longest));
  if (job->sequences == 0) return EXT_OK;
  if (job->slot_count > 1) all.slots = ext_scratch(call, (size_t)job->slot_count * sizeof only);
  if (!all.slots) return ext_last_status();

  for (int64_t i = 0; i < job->slot_count; i++) {
    const pool_slot *slot = &job->slots[i];
    all.bytes += (slot->rows + job->sequences) * slot->width * (int64_t)ext_dtype_size(job->dtype);
  }
  all.rounds = rounds_of(job, all.bytes);
  int64_t partials = 0;
  for (int64_t i = 0; i < job->slot_count; i++) {
    slot_plan p = plan_slot(&all, &job->slots[i]);
    p.first_task = all.round_tasks;
    p.first_partial = partials;
    all.slots[i] = p;
    all.round_tasks += p.tasks;
    if (p.partitions > 1 && is_long(&job->slots[i], p.partition, all.longest))
      partials += 2 * p.partitions * job->slots[i].width;
  }
  if (partials > 0) {
    all.partials = ext_scratch(call, (size_t)(partials * partial_bytes));
    if (!all.partials) return ext_last_status();
  }
  int64_t tasks = all.rounds * all.round_tasks;
  int64_t grain = ext_ceil_div(tasks, ext_max(all.bytes / TASK_BYTES, 1));
  EXT_TRY(ext_parallel_for(tasks, grain, run_range, &all));
  all.is_joining = true;
  return partials > 0 ? ext_parallel_for(tasks, grain * TASKS_PER_JOINER, run_range, &all) : EXT_OK;
}
