/* A CPU loop over rows of moderate length, on which a walk spends more time finding and staging
 * than computing. If every operand is dense along the rows, a body can take them where they lie. An
 * input may also be a column, with one value for each row, which is repeated in a buffer. */
#include "base/dtype.h"
#include "loop/track.h"

enum {
  LONG_ROW = 3 * LANES, /* a walk repeats a shorter row that is broadcast, and takes many at once */
  MAX_ROW = 4096,       /* longer ones cost a walk no more, and may be too few to share */
  MIN_PLANE = 1024,     /* elements in the first two dims; each plane takes divisions to find */
};

typedef struct job {
  const loop_plan *plan;
  const loop_work *work;
} job;

static int64_t widest_element(const loop_plan *plan) {
  int64_t widest = 1;
  for (int i = 0; i < plan->operand_count; i++)
    widest = ext_max(widest, dtype_table[plan->operands[i].dtype].size);
  return widest;
}

loop_rows_test EXT_ISA_NAME(loop_suits_rows);

bool EXT_ISA_NAME(loop_suits_rows)(const loop_plan *plan, const loop_work *work) {
  if (plan->ndim < 2 || work->output_count > 1 || !work->terms[0].body) return false;
  const int64_t length = plan->shape[0], widest = widest_element(plan);
  if (length < LANES || length > MAX_ROW || length * plan->shape[1] < MIN_PLANE) return false;

  /* A ragged row ends with a group that overlaps the one before. Wide elements cost more to stage,
   * so they are worth more of that repeated work. */
  const bool is_wide = widest >= 4;
  const int64_t repeated = pad_to_lanes(length) - length;
  if (repeated > length / (is_wide ? 2 : 3)) return false;

  bool has_gaps = false, has_column = false;
  for (int i = 0; i < plan->operand_count; i++) {
    const loop_operand *o = &plan->operands[i];
    bool is_column = i > 0 && o->strides[0] == 0;
    bool overwritten = i > 0 && o->data == plan->operands[0].data;
    if (o->strides[0] != 1 && !is_column) return false;
    if (ext_computing_dtype(o->dtype) != o->dtype || (repeated && overwritten)) return false;
    has_column |= is_column;
    has_gaps |= !is_column && o->strides[1] != length && o->strides[1] != 0;
  }
  /* Only a walk bypasses the cache, which is worth more unless it has to stage short rows. */
  if (work->streams && !(has_gaps && length * widest <= WINDOW_BYTES)) return false;
  /* A walk spreads a column over many short rows at once, which wins if they have few bytes. */
  return length >= LONG_ROW || (has_column ? is_wide : has_gaps);
}

/* One operand's way through the rows of a plane. */
typedef struct cursor {
  const char *row;
  int64_t size, step; /* the bytes of an element, and from one row to the next */
  int64_t ahead;      /* the bytes from an element to the one to prefetch, or 0 */
  char *buffer;       /* a column's value, repeated for a piece of the row; NULL for the others */
} cursor;

/* Runs `count` elements of the current row, from `first`. A loop that `is_plain` has no column, and
 * prefetches nothing. */
EXT_INLINE ext_status run_piece(bool is_plain, int operand_count, const cursor *cursors,
                                ext_pointwise_term term, int64_t first, int64_t count) {
  const void *arrays[LOOP_MAX_OPERANDS];
#pragma GCC unroll 3
  for (int i = 0; i < operand_count; i++) {
    const cursor *c = &cursors[i];
    const char *data = c->row + first * c->size;
    if (!is_plain && c->ahead) prefetch(data + c->ahead, count * c->size);
    arrays[i] = !is_plain && c->buffer ? c->buffer : data;
  }
  return term.body(count / LANES, (void *)arrays[0], arrays + 1, term.context);
}

EXT_INLINE ext_status run_plane(bool is_plain, int operand_count, cursor *cursors,
                                ext_pointwise_term term, int64_t rows, int64_t length,
                                int64_t piece) {
  const int64_t whole = length & -LANES;
  for (int64_t row = 0; row < rows; row++) {
#pragma GCC unroll 3
    for (int i = 1; i < operand_count; i++) {
      const cursor *c = &cursors[i];
      if (!is_plain && c->buffer && (c->step || row == 0))
        fill_run(c->buffer, c->row, c->size, piece * c->size);
    }
    EXT_TRY(run_piece(is_plain, operand_count, cursors, term, 0, piece));
    for (int64_t first = piece; !is_plain && first < whole; first += piece)
      EXT_TRY(run_piece(false, operand_count, cursors, term, first, ext_min(piece, whole - first)));
    if (whole < length)
      EXT_TRY(run_piece(is_plain, operand_count, cursors, term, length - LANES, LANES));
#pragma GCC unroll 3
    for (int i = 0; i < operand_count; i++) cursors[i].row += cursors[i].step;
  }
  return EXT_OK;
}

static ext_status run_rows(int64_t begin, int64_t end, void *context) {
  const loop_plan *plan = ((const job *)context)->plan;
  const loop_work *work = ((const job *)context)->work;
  const int count = plan->operand_count;
  const int64_t length = plan->shape[0], height = plan->shape[1];
  _Alignas(CACHE_LINE) char buffers[count][BUFFER_BYTES];
  cursor cursors[LOOP_MAX_OPERANDS];
  bool is_plain = true;
  for (int i = 0; i < count; i++) {
    const loop_operand *o = &plan->operands[i];
    cursor *c = &cursors[i];
    *c = (cursor){.size = dtype_table[o->dtype].size};
    c->step = o->strides[1] * c->size;
    if (o->strides[0] == 0) {
      c->buffer = buffers[i];
    } else if (work->prefetched >> i & 1) {
      c->ahead = c->step * ext_ceil_div(PREFETCH_BYTES, length * c->size);
    }
    is_plain &= !c->buffer && !c->ahead;
  }
  const ext_pointwise_term term = work->terms[0];
  const int64_t chunk = chunk_length(work, count - 1, widest_element(plan));
  const int64_t piece = ext_min(length & -LANES, is_plain ? length : chunk);
  for (int64_t row = begin, rows; row < end; row += rows) {
    for (int i = 0; i < count; i++) {
      const loop_operand *o = &plan->operands[i];
      int64_t offset = 0;
      for (int64_t d = 1, rest = row; d < plan->ndim; rest /= plan->shape[d++])
        offset += rest % plan->shape[d] * o->strides[d];
      cursors[i].row = o->data + offset * cursors[i].size;
    }
    rows = ext_min(end - row, height - row % height);
    /* The usual cases get constants, since on a short row the loops over operands would tell. */
    EXT_TRY(count == 3 && is_plain ? run_plane(true, 3, cursors, term, rows, length, piece)
            : count == 3           ? run_plane(false, 3, cursors, term, rows, length, piece)
            : count == 2           ? run_plane(false, 2, cursors, term, rows, length, piece)
                                   : run_plane(false, count, cursors, term, rows, length, piece));
  }
  return EXT_OK;
}

loop_rows_runner EXT_ISA_NAME(loop_run_rows);

ext_status EXT_ISA_NAME(loop_run_rows)(const loop_plan *plan, const loop_work *work) {
  return loop_share(plan, plan->size / plan->shape[0], run_rows, &(job){plan, work});
}
