/* The row-by-row loop, for rows of moderate length. On those the buffered loop spends more time
 * moving its cursors and copying than computing. If every operand is dense along the rows, a body
 * can take each row where it lies.
 *
 * An input may also be a "column", which has one value for each row. That value is repeated in a
 * buffer. A row that is no multiple of a group ends with a group that overlaps the one before:
 *
 *   row      |--------------------------|
 *   groups   |---------|---------|
 *                             |---------|
 *
 * The overlap is computed twice, with the same result. A "plane" is the rows of dims 0 and 1. */
#include "base/dtype.h"
#include "loop/cursor.h"

enum {
  /* The buffered loop can be quicker on shorter rows, since it gives a body many of them at
   * once. */
  LONG_ROW = 3 * GROUP_LENGTH,
  MAX_ROW = 4096,   /* longer rows suit the buffered loop, and may be too few for the threads */
  MIN_PLANE = 1024, /* elements; finding the start of each plane takes divisions */
};

typedef struct rows_job {
  const loop_plan *plan;
  const cpu_work *work;
} rows_job;

static int64_t widest_element(const loop_plan *plan) {
  int64_t widest = 1;
  for (int i = 0; i < plan->operand_count; i++)
    widest = ext_max(widest, dtype_table[plan->operands[i].dtype].size);
  return widest;
}

bool EXT_ISA_NAME(loop_suits_row_by_row)(const loop_plan *plan, const cpu_work *work) {
  if (plan->ndim < 2 || work->output_count > 1 || !work->terms[0].body) return false;
  const int64_t length = plan->shape[0], widest = widest_element(plan);
  if (length < GROUP_LENGTH || length > MAX_ROW || length * plan->shape[1] < MIN_PLANE)
    return false;

  /* The overlap is wasted work. Wide elements cost more to buffer, so they are worth more of it. */
  const bool is_wide = widest >= 4;
  const int64_t overlap = pad_to_groups(length) - length;
  if (overlap > length / (is_wide ? 2 : 3)) return false;

  bool has_gaps = false, has_column = false;
  for (int i = 0; i < plan->operand_count; i++) {
    const loop_operand *operand = &plan->operands[i];
    bool is_column = i > 0 && operand->strides[0] == 0;
    bool overwritten = i > 0 && operand->data == plan->operands[0].data;
    if (operand->strides[0] != 1 && !is_column) return false;
    /* This loop widens no 16-bit floats. In place, an overlap would read results as inputs. */
    if (ext_computing_dtype(operand->dtype) != operand->dtype || (overlap && overwritten))
      return false;
    has_column |= is_column;
    has_gaps |= !is_column && operand->strides[1] != length && operand->strides[1] != 0;
  }
  /* Only the buffered loop has non-temporal stores, which gain more unless it has to copy short
   * rows. */
  if (work->bypasses_cache && !(has_gaps && length * widest <= WINDOW_BYTES)) return false;
  /* The buffered loop repeats a column over many short rows at once, which wins if elements are
   * narrow. */
  return length >= LONG_ROW || (has_column ? is_wide : has_gaps);
}

/* One operand's position in a plane. */
typedef struct row_cursor {
  const char *row;
  int64_t size, step;        /* the bytes of an element, and from one row to the next */
  int64_t prefetch_distance; /* the bytes from an element to the one to prefetch, or 0 */
  char *buffer;              /* a column's value, repeated for one strip; NULL for other operands */
} row_cursor;

/* Calls the body on `count` elements of the current row, from `first` on. `is_simple` says that no
 * operand is a column or is prefetched. */
EXT_INLINE ext_status run_strip(bool is_simple, int operand_count, const row_cursor *cursors,
                                ext_pointwise_term term, int64_t first, int64_t count) {
  const void *arrays[LOOP_MAX_OPERANDS];
#pragma GCC unroll 3
  for (int i = 0; i < operand_count; i++) {
    const row_cursor *cursor = &cursors[i];
    const char *data = cursor->row + first * cursor->size;
    if (!is_simple && cursor->prefetch_distance)
      prefetch(data + cursor->prefetch_distance, count * cursor->size);
    arrays[i] = !is_simple && cursor->buffer ? cursor->buffer : data;
  }
  return term.body(count / GROUP_LENGTH, (void *)arrays[0], arrays + 1, term.context);
}

EXT_INLINE ext_status run_plane(bool is_simple, int operand_count, row_cursor *cursors,
                                ext_pointwise_term term, int64_t rows, int64_t length,
                                int64_t strip) {
  const int64_t whole = length & -GROUP_LENGTH;
  for (int64_t row = 0; row < rows; row++) {
#pragma GCC unroll 3
    for (int i = 1; i < operand_count; i++) {
      const row_cursor *cursor = &cursors[i];
      if (!is_simple && cursor->buffer && (cursor->step || row == 0))
        fill_span(cursor->buffer, cursor->row, cursor->size, strip * cursor->size);
    }
    EXT_TRY(run_strip(is_simple, operand_count, cursors, term, 0, strip));
    for (int64_t first = strip; !is_simple && first < whole; first += strip)
      EXT_TRY(run_strip(false, operand_count, cursors, term, first, ext_min(strip, whole - first)));
    if (whole < length)
      EXT_TRY(
          run_strip(is_simple, operand_count, cursors, term, length - GROUP_LENGTH, GROUP_LENGTH));
#pragma GCC unroll 3
    for (int i = 0; i < operand_count; i++) cursors[i].row += cursors[i].step;
  }
  return EXT_OK;
}

/* Runs the rows [begin, end), which are counted through all planes. */
static ext_status run_rows(int64_t begin, int64_t end, void *context) {
  const loop_plan *plan = ((const rows_job *)context)->plan;
  const cpu_work *work = ((const rows_job *)context)->work;
  const int count = plan->operand_count;
  const int64_t length = plan->shape[0], height = plan->shape[1];
  _Alignas(CACHE_LINE) char buffers[count][BUFFER_BYTES];
  row_cursor cursors[LOOP_MAX_OPERANDS];
  bool is_simple = true;
  for (int i = 0; i < count; i++) {
    const loop_operand *operand = &plan->operands[i];
    row_cursor *cursor = &cursors[i];
    *cursor = (row_cursor){.size = dtype_table[operand->dtype].size};
    cursor->step = operand->strides[1] * cursor->size;
    if (operand->strides[0] == 0) {
      cursor->buffer = buffers[i];
    } else if (work->large_operands >> i & 1) {
      cursor->prefetch_distance =
          cursor->step * ext_ceil_div(PREFETCH_BYTES, length * cursor->size);
    }
    is_simple &= !cursor->buffer && !cursor->prefetch_distance;
  }
  const ext_pointwise_term term = work->terms[0];
  const int64_t max_strip = strip_length(work, count - 1, widest_element(plan));
  const int64_t strip = ext_min(length & -GROUP_LENGTH, is_simple ? length : max_strip);
  for (int64_t row = begin, rows; row < end; row += rows) {
    for (int i = 0; i < count; i++) {
      const loop_operand *operand = &plan->operands[i];
      int64_t offset = 0;
      for (int64_t d = 1, rest = row; d < plan->ndim; rest /= plan->shape[d++])
        offset += rest % plan->shape[d] * operand->strides[d];
      cursors[i].row = operand->data + offset * cursors[i].size;
    }
    rows = ext_min(end - row, height - row % height);
    /* The usual cases get constants, since on a short row the loops over operands take a noticeable
     * share of the time. */
    EXT_TRY(count == 3 && is_simple ? run_plane(true, 3, cursors, term, rows, length, strip)
            : count == 3            ? run_plane(false, 3, cursors, term, rows, length, strip)
            : count == 2            ? run_plane(false, 2, cursors, term, rows, length, strip)
                                    : run_plane(false, count, cursors, term, rows, length, strip));
  }
  return EXT_OK;
}

ext_status EXT_ISA_NAME(loop_run_row_by_row)(const loop_plan *plan, const cpu_work *work) {
  return loop_parallel_for(plan, plan->size / plan->shape[0], run_rows, &(rows_job){plan, work});
}
