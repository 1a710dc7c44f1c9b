/* The buffered loop, which runs a body over operands of any layout, much as NumPy's buffered
 * iterator does. Each operand has a cursor (cursor.h) that presents a window of it as a dense
 * array. The work is divided at three levels:
 *
 *   batch   the elements that are in every operand's window at once, so no cursor need move
 *   strip   a kilobyte or two of a batch: one call of the body
 *   group   64 elements, the unit that a body takes
 *
 *   x       |---- window ----|---- window ----|
 *   y       |-- window --|-- window --|-- window --|
 *   batches |------------|---|--------|-------|
 *
 * Each strip is widened from 16-bit floats, computed, narrowed and stored before the next, while
 * later ones are prefetched. Strips are short so that this work overlaps the waits for memory. */
#include "loop/buffered.h"

#include "base/dtype.h"

static operand_cursor *output_cursor(const loop_iterator *iterator, int output) {
  return &iterator->cursors[output ? iterator->input_count + output : 0];
}

loop_iterator iterator_open(const loop_plan *plan, const cpu_work *work, operand_cursor *cursors) {
  int widest = 1, widest_computing = 1;
  for (int i = 0; i < plan->operand_count; i++) {
    ext_dtype dtype = plan->operands[i].dtype;
    widest = (int)ext_max(widest, dtype_table[dtype].size);
    widest_computing = (int)ext_max(widest_computing, dtype_table[ext_computing_dtype(dtype)].size);
  }
  const int input_count = plan->operand_count - work->output_count;
  loop_iterator iterator = {
      .work = work,
      .cursors = cursors,
      .input_count = input_count,
      .lengths = {strip_length(work, input_count, widest), WINDOW_BYTES / widest_computing}};
  /* Operands that fit the cache cause no waits to overlap, so strips can be longer. */
  if (!work->large_operands && !work->bypasses_cache)
    iterator.lengths.strip = iterator.lengths.window;
  for (int i = 0; i < plan->operand_count; i++)
    cursor_open(&cursors[i], plan, i, iterator.lengths, work->large_operands >> i & 1);
  for (int i = 0; i < work->output_count; i++) {
    operand_cursor *out = output_cursor(&iterator, i);
    out->bypasses_cache = work->bypasses_cache && cursor_has_long_spans(out);
    if (out->bypasses_cache) out->prefetch_distance = 0;
  }
  return iterator;
}

/* One operand's elements in a batch, as a dense array that is consumed strip by strip. */
typedef struct batch_array {
  char *data;           /* the next strip */
  int64_t group_bytes;  /* 0 if every strip is the same, as for a scalar */
  ext_dtype half_dtype; /* the 16-bit float to widen from or narrow to, or 0 */
  bool bypasses_cache;
  char *strip_buffer; /* holds a strip for the body, if that can't use `data` directly */

  /* The next address to prefetch, or NULL. From `prefetch_jump_at` on, which is the end of a span,
   * `prefetch_jump` is added to it to get into the next span. */
  const char *prefetch_at, *prefetch_jump_at;
  int64_t prefetch_bytes; /* for each group */
  int64_t prefetch_jump;
} batch_array;

/* An array that needs no conversion and no prefetching. `step` is in bytes. */
EXT_INLINE batch_array plain_array(char *data, int64_t step) {
  return (batch_array){data, step * GROUP_LENGTH, EXT_NO_DTYPE, false, NULL, NULL, NULL, 0, 0};
}

EXT_INLINE batch_array array_of(operand_cursor *cursor, char *data, int64_t step) {
  batch_array array = plain_array(data, step);
  array.half_dtype = cursor->half_dtype;
  if (cursor->half_dtype) array.strip_buffer = cursor->widened;
  return array;
}

/* The operand's own memory, from `index` on. */
EXT_INLINE batch_array array_in_place(const loop_iterator *iterator, operand_cursor *cursor,
                                      int64_t index, int64_t end) {
  batch_array array = array_of(cursor, cursor_address(cursor, index), cursor->element_bytes);
  array.bypasses_cache = cursor->bypasses_cache && (uintptr_t)array.data % CACHE_LINE == 0;
  if (array.bypasses_cache) array.strip_buffer = cursor->widened;
  if (!cursor->prefetch_distance) return array;
  array.prefetch_at = array.data + cursor->prefetch_distance;
  array.prefetch_bytes = array.group_bytes;
  array.prefetch_jump_at = cursor_address(cursor, ext_min(cursor->end, end));
  array.prefetch_jump =
      end < cursor->end ? iterator->skip * cursor->element_bytes : cursor->span_gap;
  return array;
}

/* Makes an array in a buffer prefetch its operand's memory, a little with each strip. Prefetching a
 * whole window at once, when the buffer is filled, would stall. */
EXT_INLINE batch_array with_prefetching(batch_array array, const operand_cursor *cursor,
                                        int64_t index) {
  int64_t left;
  if (cursor->group_extent)
    array.prefetch_at = cursor_locate(cursor, index, &left) + cursor->prefetch_distance;
  array.prefetch_bytes = cursor->group_extent;
  return array;
}

/* An input's buffer. 16-bit floats were widened when it was filled, to twice their size. */
EXT_INLINE batch_array buffered_input(operand_cursor *in, int64_t index) {
  char *address = cursor_address(in, index);
  return in->half_dtype ? plain_array(in->widened + 2 * (address - in->buffer), 2 * in->step)
                        : plain_array(address, in->step);
}

/* Returns the next strip and advances past it, prefetching as much again. */
EXT_INLINE char *next_strip(batch_array *array, int64_t groups) {
  char *data = array->data;
  array->data += groups * array->group_bytes;
  if (!array->prefetch_at) return data;
  int64_t prefetch_bytes = groups * array->prefetch_bytes;
  prefetch_by_fours(array->prefetch_at +
                        (array->prefetch_at < array->prefetch_jump_at ? 0 : array->prefetch_jump),
                    prefetch_bytes);
  array->prefetch_at += prefetch_bytes;
  return data;
}

/* The inner loop, over the strips of a batch. A term with no body copies the last input. `last` is
 * that input before it is widened, so that such a copy need not convert. */
EXT_INLINE ext_status run_strips(const loop_iterator *iterator, int input_count,
                                 batch_array *inputs, int output_count, batch_array *outputs,
                                 batch_array last, int64_t groups_left) {
  const ext_pointwise_term *terms = iterator->work->terms;
  const void *values[EXT_POINTWISE_MAX_INPUTS];
  for (int64_t groups = iterator->lengths.strip / GROUP_LENGTH; groups_left > 0;
       groups_left -= groups) {
    groups = ext_min(groups, groups_left);
#pragma GCC unroll 3
    for (int i = 0; i < input_count; i++) {
      values[i] = next_strip(&inputs[i], groups);
      if (!inputs[i].half_dtype) continue;
      widen_array(inputs[i].half_dtype, inputs[i].strip_buffer, values[i], groups * GROUP_LENGTH);
      values[i] = inputs[i].strip_buffer;
    }
#pragma GCC unroll 2
    for (int i = 0; i < output_count; i++) {
      batch_array *out = &outputs[i];
      char *to = next_strip(out, groups);
      const char *from = out->strip_buffer;
      ext_dtype half_dtype = out->half_dtype;
      if (terms[i].body) {
        EXT_TRY(terms[i].body(groups, from ? out->strip_buffer : to, values, terms[i].context));
      } else if (half_dtype == last.half_dtype) {
        from = last.data;
        half_dtype = EXT_NO_DTYPE;
      } else {
        from = values[input_count - 1];
      }
      if (from) store_array(half_dtype, out->bypasses_cache, to, from, groups * out->group_bytes);
    }
    last.data += groups * last.group_bytes;
  }
  return EXT_OK;
}

/* Runs a batch of `count` elements. Every input's window holds them, padded to whole groups. An
 * output that can't be stored where it lies is collected in its buffer, and written out at the
 * end. */
EXT_INLINE ext_status run_batch(loop_iterator *iterator, int64_t index, int64_t count,
                                int64_t end) {
  const int input_count = iterator->input_count, output_count = iterator->work->output_count;
  const int64_t padded = pad_to_groups(count);
  batch_array inputs[EXT_POINTWISE_MAX_INPUTS], outputs[EXT_POINTWISE_MAX_INPUTS];
  for (int i = 0; i < input_count; i++) {
    operand_cursor *in = &iterator->cursors[1 + i];
    inputs[i] = in->is_buffered ? with_prefetching(buffered_input(in, index), in, index)
                                : array_in_place(iterator, in, index, end);
  }
  operand_cursor *last = &iterator->cursors[input_count];
  batch_array unwidened = array_of(last, cursor_address(last, index), last->step);

  uint32_t collected = 0;
  for (int i = 0; i < output_count; i++) {
    operand_cursor *out = output_cursor(iterator, i);
    if (i == 0 && iterator->terms) {
      outputs[i] = plain_array(iterator->terms, iterator->term_size);
    } else if (count == padded && cursor_holds(out, index, count)) {
      outputs[i] = array_in_place(iterator, out, index, end);
    } else {
      outputs[i] = with_prefetching(array_of(out, out->buffer, out->element_bytes), out, index);
      collected |= 1U << i;
    }
  }

  /* The usual numbers of operands are passed as constants, so that the loops over them unroll. That
   * halves the instructions for each strip. */
  int64_t groups = padded / GROUP_LENGTH;
  EXT_TRY(
      output_count == 1 && input_count == 1
          ? run_strips(iterator, 1, inputs, 1, outputs, unwidened, groups)
      : output_count == 1 && input_count == 2
          ? run_strips(iterator, 2, inputs, 1, outputs, unwidened, groups)
      : output_count == 2 && input_count == 3
          ? run_strips(iterator, 3, inputs, 2, outputs, unwidened, groups)
          : run_strips(iterator, input_count, inputs, output_count, outputs, unwidened, groups));
  for (int i = 0; i < output_count; i++) {
    operand_cursor *out = output_cursor(iterator, i);
    if (collected >> i & 1) cursor_write(out, index, count, out->buffer, true);
  }
  if (iterator->terms) iterator->terms += count * iterator->term_size;
  return EXT_OK;
}

/* Shortens a batch to what an output can take at once. With `aligns`, the batch stops at the next
 * cache line if it starts inside one, so that later batches store whole lines. */
EXT_INLINE int64_t fit_to_output(operand_cursor *out, bool aligns, int64_t index, int64_t count) {
  if (!cursor_has_long_spans(out)) return ext_min(count, out->lengths.window / 2);
  if (!cursor_holds(out, index, 1)) cursor_seek_span(out, index);
  int64_t to_line = (int64_t)(-(uintptr_t)cursor_address(out, index) % CACHE_LINE);
  if (aligns && to_line >= out->element_bytes) count = ext_min(count, to_line / out->element_bytes);
  return ext_min(count, out->end - index);
}

/* Moves an input's window to `index` if need be, and shortens a batch to what the window holds. */
EXT_INLINE int64_t fit_to_input(operand_cursor *in, int64_t index, int64_t count, int64_t end) {
  if (index + GROUP_LENGTH > end) {
    cursor_fetch_tail(in, index, count);
    return count;
  }
  if (!cursor_holds(in, index, GROUP_LENGTH)) cursor_fetch(in, index, end);
  return ext_min(count, in->end - index);
}

ext_status iterator_advance(loop_iterator *iterator, int64_t *index, int64_t wanted, int64_t end) {
  const int first_stored = iterator->terms ? 1 : 0;
  for (int64_t at = *index, count; at < wanted; *index = at += count) {
    count = ext_min(pad_to_groups(wanted - at), end - at);
    for (int i = first_stored; i < iterator->work->output_count; i++) {
      operand_cursor *out = output_cursor(iterator, i);
      /* Aligning costs a short batch, so it is for non-temporal stores and for very long spans. */
      bool aligns = i == first_stored &&
                    (out->bypasses_cache || out->view.shape[0] >= 4 * iterator->lengths.window);
      count = fit_to_output(out, aligns, at, count);
    }
    for (int i = 1; i <= iterator->input_count; i++)
      count = fit_to_input(&iterator->cursors[i], at, count, end);
    if (count > GROUP_LENGTH) count &= -GROUP_LENGTH;
    EXT_TRY(run_batch(iterator, at, count, end));
  }
  return EXT_OK;
}

ext_status EXT_ISA_NAME(loop_run_buffered)(const loop_plan *plan, const cpu_work *work,
                                           int64_t begin, int64_t end) {
  operand_cursor cursors[plan->operand_count];
  loop_iterator iterator = iterator_open(plan, work, cursors);
  ext_status status = iterator_advance(&iterator, &begin, end, end);
  if (work->bypasses_cache) ext_finish_streaming();
  return status;
}
