/* A body sees only dense arrays of computing types. It runs on short chunks, each fetched, widened,
 * computed, narrowed and stored before the next, so that this work overlaps the waits for memory.
 */
#include "loop/walk.h"

#include "base/dtype.h"

static track *output_track(const walker *w, int output) {
  return &w->tracks[output ? w->input_count + output : 0];
}

walker walker_open(const loop_plan *plan, const loop_work *work, track *tracks) {
  int widest = 1, widest_computing = 1;
  for (int i = 0; i < plan->operand_count; i++) {
    ext_dtype dtype = plan->operands[i].dtype;
    widest = (int)ext_max(widest, dtype_table[dtype].size);
    widest_computing = (int)ext_max(widest_computing, dtype_table[ext_computing_dtype(dtype)].size);
  }
  const int input_count = plan->operand_count - work->output_count;
  walker w = {.work = work,
              .tracks = tracks,
              .input_count = input_count,
              .pace = {chunk_length(work, input_count, widest), WINDOW_BYTES / widest_computing}};
  if (!work->prefetched && !work->streams) w.pace.chunk = w.pace.window; /* nothing to wait for */
  for (int i = 0; i < plan->operand_count; i++)
    track_open(&tracks[i], plan, i, w.pace, work->prefetched >> i & 1);
  for (int i = 0; i < work->output_count; i++) {
    track *out = output_track(&w, i);
    out->streams = work->streams && track_has_long_runs(out);
    if (out->streams) out->ahead = 0;
  }
  return w;
}

/* A dense array for one block of one operand. */
typedef struct array {
  char *data;
  int64_t group_bytes; /* of LANES elements, or 0 if each chunk is the same */
  ext_dtype half;      /* to widen from or narrow to, or 0 */
  bool streams;
  char *room; /* for a chunk of computing values, if those can't be in `data` */

  /* Memory that later chunks will need, or NULL. At `turn` it goes on past a gap. */
  const char *coming, *turn;
  int64_t coming_bytes; /* for each group */
  int64_t gap;
} array;

EXT_INLINE array plain_array(char *data, int64_t step) {
  return (array){data, step * LANES, EXT_NO_DTYPE, false, NULL, NULL, NULL, 0, 0};
}

EXT_INLINE array array_of(track *t, char *data, int64_t step) {
  array a = plain_array(data, step);
  a.half = t->half;
  if (t->half) a.room = t->wide;
  return a;
}

EXT_INLINE array array_in_place(const walker *w, track *t, int64_t index, int64_t end) {
  array a = array_of(t, track_at(t, index), t->size);
  a.streams = t->streams && (uintptr_t)a.data % CACHE_LINE == 0;
  if (a.streams) a.room = t->wide;
  if (!t->ahead) return a;
  a.coming = a.data + t->ahead;
  a.coming_bytes = a.group_bytes;
  a.turn = track_at(t, ext_min(t->end, end));
  a.gap = end < t->end ? w->skip * t->size : t->gap;
  return a;
}

/* What is staged is prefetched with each chunk too, as a burst for a whole window would stall. */
EXT_INLINE array prefetching(array a, const track *t, int64_t index) {
  int64_t left;
  if (t->group_span) a.coming = track_locate(t, index, &left) + t->ahead;
  a.coming_bytes = t->group_span;
  return a;
}

EXT_INLINE array staged_input(track *in, int64_t index) {
  char *raw = track_at(in, index);
  return in->half ? plain_array(in->wide + 2 * (raw - in->raw), 2 * in->step)
                  : plain_array(raw, in->step);
}

EXT_INLINE char *take(array *a, int64_t groups) {
  char *data = a->data;
  a->data += groups * a->group_bytes;
  if (!a->coming) return data;
  int64_t coming_bytes = groups * a->coming_bytes;
  prefetch_by_fours(a->coming + (a->coming < a->turn ? 0 : a->gap), coming_bytes);
  a->coming += coming_bytes;
  return data;
}

/* `last` is the last input before it is widened, for a term that has no body. */
EXT_INLINE ext_status run_chunks(const walker *w, int input_count, array *inputs, int output_count,
                                 array *outputs, array last, int64_t groups_left) {
  const ext_pointwise_term *terms = w->work->terms;
  const void *values[EXT_POINTWISE_MAX_INPUTS];
  for (int64_t groups = w->pace.chunk / LANES; groups_left > 0; groups_left -= groups) {
    groups = ext_min(groups, groups_left);
#pragma GCC unroll 3
    for (int i = 0; i < input_count; i++) {
      values[i] = take(&inputs[i], groups);
      if (!inputs[i].half) continue;
      widen(inputs[i].half, inputs[i].room, values[i], groups * LANES);
      values[i] = inputs[i].room;
    }
#pragma GCC unroll 2
    for (int i = 0; i < output_count; i++) {
      array *out = &outputs[i];
      char *to = take(out, groups);
      const char *from = out->room;
      ext_dtype half = out->half;
      if (terms[i].body) {
        EXT_TRY(terms[i].body(groups, from ? out->room : to, values, terms[i].context));
      } else if (half == last.half) {
        from = last.data;
        half = EXT_NO_DTYPE;
      } else {
        from = values[input_count - 1];
      }
      if (from) store(half, out->streams, to, from, groups * out->group_bytes);
    }
    last.data += groups * last.group_bytes;
  }
  return EXT_OK;
}

/* Runs `count` elements that every input's window holds, padding included. An output that can't be
 * stored where it lies is collected in its buffer first. */
EXT_INLINE ext_status run_block(walker *w, int64_t index, int64_t count, int64_t end) {
  const int input_count = w->input_count, output_count = w->work->output_count;
  const int64_t padded = pad_to_lanes(count);
  array inputs[EXT_POINTWISE_MAX_INPUTS], outputs[EXT_POINTWISE_MAX_INPUTS];
  for (int i = 0; i < input_count; i++) {
    track *in = &w->tracks[1 + i];
    inputs[i] = in->staged ? prefetching(staged_input(in, index), in, index)
                           : array_in_place(w, in, index, end);
  }
  track *last = &w->tracks[input_count];
  array raw = array_of(last, track_at(last, index), last->step);

  uint32_t collected = 0;
  for (int i = 0; i < output_count; i++) {
    track *out = output_track(w, i);
    if (i == 0 && w->terms) {
      outputs[i] = plain_array(w->terms, w->term_size);
    } else if (count == padded && track_holds(out, index, count)) {
      outputs[i] = array_in_place(w, out, index, end);
    } else {
      outputs[i] = prefetching(array_of(out, out->raw, out->size), out, index);
      collected |= 1U << i;
    }
  }

  /* The usual counts are constants, which halves the instructions for each chunk. */
  int64_t groups = padded / LANES;
  EXT_TRY(output_count == 1 && input_count == 1 ? run_chunks(w, 1, inputs, 1, outputs, raw, groups)
          : output_count == 1 && input_count == 2
              ? run_chunks(w, 2, inputs, 1, outputs, raw, groups)
          : output_count == 2 && input_count == 3
              ? run_chunks(w, 3, inputs, 2, outputs, raw, groups)
              : run_chunks(w, input_count, inputs, output_count, outputs, raw, groups));
  for (int i = 0; i < output_count; i++) {
    track *out = output_track(w, i);
    if (collected >> i & 1) track_write(out, index, count, out->raw, true);
  }
  if (w->terms) w->terms += count * w->term_size;
  return EXT_OK;
}

/* Shortens a block to what an output can take at once. With `aligns`, a short block comes first if
 * that lets the next ones store whole cache lines. */
EXT_INLINE int64_t fit_to_output(track *out, bool aligns, int64_t index, int64_t count) {
  if (!track_has_long_runs(out)) return ext_min(count, out->pace.window / 2);
  if (!track_holds(out, index, 1)) track_find_run(out, index);
  int64_t to_line = (int64_t)(-(uintptr_t)track_at(out, index) % CACHE_LINE);
  if (aligns && to_line >= out->size) count = ext_min(count, to_line / out->size);
  return ext_min(count, out->end - index);
}

EXT_INLINE int64_t fit_to_input(track *in, int64_t index, int64_t count, int64_t end) {
  if (index + LANES > end) {
    track_fetch_tail(in, index, count);
    return count;
  }
  if (!track_holds(in, index, LANES)) track_fetch(in, index, end);
  return ext_min(count, in->end - index);
}

ext_status walker_step(walker *w, int64_t *index, int64_t wanted, int64_t end) {
  const int first_stored = w->terms ? 1 : 0;
  for (int64_t at = *index, count; at < wanted; *index = at += count) {
    count = ext_min(pad_to_lanes(wanted - at), end - at);
    for (int i = first_stored; i < w->work->output_count; i++) {
      track *out = output_track(w, i);
      bool aligns = i == first_stored && (out->streams || out->view.shape[0] >= 4 * w->pace.window);
      count = fit_to_output(out, aligns, at, count);
    }
    for (int i = 1; i <= w->input_count; i++) count = fit_to_input(&w->tracks[i], at, count, end);
    if (count > LANES) count &= -LANES;
    EXT_TRY(run_block(w, at, count, end));
  }
  return EXT_OK;
}

loop_walker EXT_ISA_NAME(loop_walk);

ext_status EXT_ISA_NAME(loop_walk)(const loop_plan *plan, const loop_work *work, int64_t begin,
                                   int64_t end) {
  track tracks[plan->operand_count];
  walker w = walker_open(plan, work, tracks);
  ext_status status = walker_step(&w, &begin, end, end);
  if (work->streams) ext_finish_streaming();
  return status;
}
