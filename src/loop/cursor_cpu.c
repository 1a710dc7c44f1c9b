/* Sets up a cursor for its operand's layout, and moves its window. See cursor.h. */
#include <stdlib.h>

#include "base/dtype.h"
#include "loop/cursor.h"

enum {
  SHORT_DIM = 16,      /* a dim below this has too few steps to pay for starting a loop */
  MAX_INNER_SIZE = 32, /* elements of an inner block; a window must hold many */
};

/* Makes dim 0 a span, which is dense or one repeated value. If it is neither, a dim of size 1 goes
 * inside it, so that each element is a span. The same goes for a repeated value of 16 bytes, which
 * is too wide for fill_spans. */
static void make_dim_0_a_span(operand_cursor *cursor) {
  loop_view *view = &cursor->view;
  if (view->strides[0] == 1 || (view->strides[0] == 0 && cursor->element_bytes <= 8)) return;
  for (int d = view->ndim++; d > 0; d--) {
    view->shape[d] = view->shape[d - 1];
    view->strides[d] = view->strides[d - 1];
  }
  view->shape[0] = view->strides[0] = 1;
}

/* Adds short dims to the inner block, so that the copying loop runs along a long one. */
static void choose_inner_block(operand_cursor *cursor) {
  const loop_view *view = &cursor->view;
  cursor->inner_size = view->shape[0];
  cursor->inner_ndim = 1;
  if (view->strides[0] == 0) return; /* a fill overruns its span, so fills must go in order */
  while (cursor->inner_ndim < view->ndim - 1 && view->shape[cursor->inner_ndim] < SHORT_DIM &&
         cursor->inner_size * view->shape[cursor->inner_ndim] <= MAX_INNER_SIZE)
    cursor->inner_size *= view->shape[cursor->inner_ndim++];
}

/* Looks for the outermost broadcast dim whose period fits a window, and repeats for long enough to
 * pay for filling the buffer. */
static void choose_period(operand_cursor *cursor) {
  const loop_view *view = &cursor->view;
  cursor->repeat_length = 0;
  cursor->repeated = NULL;
  for (int64_t d = 0, inner = 1; d < view->ndim && inner <= cursor->lengths.window;
       inner *= view->shape[d++]) {
    if (view->strides[d] != 0 || inner * view->shape[d] < 2 * inner + cursor->lengths.window)
      continue;
    cursor->period = inner;
    cursor->repeat_length = inner * view->shape[d];
  }
}

/* Chooses how far ahead to prefetch: about PREFETCH_BYTES of the memory that is actually read. */
static void choose_prefetch(operand_cursor *cursor) {
  const loop_view *view = &cursor->view;
  if (view->strides[0] == 0) return; /* few bytes, which the hardware keeps up with */
  int64_t span_bytes = view->shape[0] * cursor->element_bytes, extent = span_bytes;
  int64_t step = cursor->inner_ndim < view->ndim
                     ? view->strides[cursor->inner_ndim] * cursor->element_bytes
                     : 0;
  /* Very long spans, or only one: prefetch within the span. */
  if (span_bytes >= PREFETCH_BYTES || step == 0) {
    cursor->prefetch_distance = PREFETCH_BYTES;
    cursor->span_gap = step ? step - span_bytes : 0;
    return;
  }
  for (int d = 1; d < cursor->inner_ndim; d++)
    extent += (view->shape[d] - 1) * llabs(view->strides[d]) * cursor->element_bytes;
  if (!cursor_has_long_spans(cursor) && extent <= step &&
      step <= cursor->inner_size * cursor->element_bytes + CACHE_LINE) {
    /* Short spans with small gaps: prefetch gaps and all, past the window in the buffer. */
    cursor->group_extent = ext_ceil_div(GROUP_LENGTH * step, cursor->inner_size);
    cursor->prefetch_distance =
        cursor->lengths.window / GROUP_LENGTH * cursor->group_extent + PREFETCH_BYTES / 2;
  } else {
    /* Otherwise prefetch the same position in a later span. */
    cursor->prefetch_distance =
        step * ext_ceil_div(PREFETCH_BYTES, ext_min(llabs(step), span_bytes + CACHE_LINE));
  }
}

void cursor_open(operand_cursor *cursor, const loop_plan *plan, int operand, step_lengths lengths,
                 bool prefetches) {
  loop_view_of(plan, operand, &cursor->view);
  cursor->element_bytes = dtype_table[cursor->view.dtype].size;
  cursor->half_dtype = ext_computing_dtype(cursor->view.dtype) != cursor->view.dtype
                           ? cursor->view.dtype
                           : EXT_NO_DTYPE;
  cursor->begin = cursor->end = 0;
  cursor->prefetch_distance = cursor->span_gap = cursor->group_extent = 0;
  cursor->bypasses_cache = false;
  cursor->lengths = lengths;
  make_dim_0_a_span(cursor);
  choose_inner_block(cursor);
  choose_period(cursor);
  if (prefetches) choose_prefetch(cursor);
}

static void set_window(operand_cursor *cursor, char *base, int64_t begin, int64_t end,
                       int64_t step) {
  cursor->base = base;
  cursor->begin = begin;
  cursor->end = end;
  cursor->step = step;
  cursor->is_buffered = base == cursor->buffer;
}

void cursor_seek_span(operand_cursor *cursor, int64_t index) {
  int64_t left = 0;
  char *data = cursor->view.strides[0] == 1 ? cursor_locate(cursor, index, &left) : NULL;
  set_window(cursor, data, index, index + left, cursor->element_bytes);
  if (!cursor->bypasses_cache || cursor->view.ndim == 1) return;
  /* A cache line that a span only partly covers gets ordinary stores, which must first read it. So
   * prefetch those at this span's end and the next one's start. */
  char *end = data + left * cursor->element_bytes,
       *next = end + (cursor->view.strides[1] - cursor->view.shape[0]) * cursor->element_bytes;
  if ((uintptr_t)end % CACHE_LINE) __builtin_prefetch(end);
  if ((uintptr_t)next % CACHE_LINE) __builtin_prefetch(next);
}

/* Repeats the first `have` bytes until there are `want`, doubling them each time. */
static void repeat_bytes(char *bytes, int64_t have, int64_t want) {
  for (; have < want; have *= 2) memcpy(bytes + have, bytes, (size_t)ext_min(have, want - have));
}

static void widen_buffer(operand_cursor *cursor, int64_t count) {
  if (cursor->half_dtype) widen_array(cursor->half_dtype, cursor->widened, cursor->buffer, count);
}

/* Fetches from a scalar, or a short row that is broadcast. The buffer is filled with a period more
 * than a window, so that a window can start at any phase, and is reused for as long as the same
 * elements repeat. False if the repetition ends within a group of `index`. */
static bool fetch_repeats(operand_cursor *cursor, int64_t index) {
  bool same_repetition = cursor->repeated && index >= cursor->repeat_begin &&
                         index < cursor->repeat_begin + cursor->repeat_length;
  int64_t begin = same_repetition ? cursor->repeat_begin : index - index % cursor->repeat_length,
          end = begin + cursor->repeat_length;
  if (index + GROUP_LENGTH > end) return false;

  int64_t buffered =
      cursor->period == 1 ? cursor->lengths.strip : cursor->period + cursor->lengths.window;
  int64_t left;
  const char *source = same_repetition ? cursor->repeated : cursor_locate(cursor, begin, &left);
  if (source != cursor->repeated) {
    int64_t read = cursor->period == 1 ? buffered : cursor->period;
    cursor_copy(cursor, false, begin, read, cursor->buffer);
    repeat_bytes(cursor->buffer, read * cursor->element_bytes, buffered * cursor->element_bytes);
    widen_buffer(cursor, buffered);
  }
  cursor->repeated = source;
  cursor->repeat_begin = begin;
  if (cursor->period == 1) {
    set_window(cursor, cursor->buffer, begin, end, 0);
  } else {
    begin = index - (index - begin) % cursor->period;
    set_window(cursor, cursor->buffer, begin, ext_min(end, begin + buffered),
               cursor->element_bytes);
  }
  return true;
}

/* Copies the flat indices [begin, end) into the buffer, and makes them the window. */
static void fill_buffer(operand_cursor *cursor, int64_t begin, int64_t end) {
  cursor_copy(cursor, false, begin, end - begin, cursor->buffer);
  set_window(cursor, cursor->buffer, begin, end, cursor->element_bytes);
  cursor->repeated = NULL;
}

void cursor_fetch(operand_cursor *cursor, int64_t index, int64_t limit) {
  if (cursor->repeat_length && fetch_repeats(cursor, index)) return;
  int64_t begin = index, end = index + GROUP_LENGTH;
  if (cursor_has_long_spans(cursor)) {
    cursor_seek_span(cursor, index); /* only a group that crosses two long spans is buffered */
    if (end <= cursor->end) return;
  } else if (!cursor->repeat_length) {
    end = ext_min(index + cursor->lengths.window, limit);
    /* Round outwards to whole inner blocks, which one loop can copy. */
    if (cursor->inner_size > 1 && cursor->inner_size <= cursor->lengths.window / 4) {
      begin -= begin % cursor->inner_size;
      end = ext_ceil_div(end, cursor->inner_size) * cursor->inner_size;
    }
  }
  fill_buffer(cursor, begin, end);
  widen_buffer(cursor, end - begin);
}

void cursor_fetch_tail(operand_cursor *cursor, int64_t index, int64_t count) {
  int64_t padded = pad_to_groups(count);
  fill_buffer(cursor, index, index + count);
  repeat_bytes(cursor->buffer + (count - 1) * cursor->element_bytes, cursor->element_bytes,
               (padded - count + 1) * cursor->element_bytes);
  widen_buffer(cursor, padded);
}

void cursor_write(operand_cursor *cursor, int64_t index, int64_t count, const char *values,
                  bool are_narrowed) {
  ext_dtype narrow_to = are_narrowed ? EXT_NO_DTYPE : cursor->half_dtype;
  int64_t bytes = count * cursor->element_bytes, stored = 0;
  char *to = cursor_holds(cursor, index, count) ? cursor_address(cursor, index) : NULL;
  /* Whole cache lines go straight to the window, if it holds these elements. */
  if (to) {
    stored = bytes & -CACHE_LINE;
    store_array(narrow_to, cursor->bypasses_cache && (uintptr_t)to % CACHE_LINE == 0, to, values,
                stored);
    if (stored == bytes) return;
  }
  const char *rest = values + stored;
  if (narrow_to) {
    store_array(narrow_to, false, cursor->buffer, values + 2 * stored, bytes - stored);
    rest = cursor->buffer;
  }
  if (to) {
    memmove(to + stored, rest, (size_t)(bytes - stored));
  } else {
    cursor_copy(cursor, true, index, count, (char *)rest);
  }
}
