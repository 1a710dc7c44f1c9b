/* Moves the window of a track. */
#include <stdlib.h>

#include "base/dtype.h"
#include "loop/track.h"

enum {
  SHORT_DIM = 16, /* too few steps to pay for starting a loop */
  MAX_SLAB = 32,  /* elements; a window must have many of them */
};

/* Gives a dim 0 that is no run a run of one element inside it. */
static void start_with_run(track *t) {
  loop_view *view = &t->view;
  if (view->strides[0] == 1 || (view->strides[0] == 0 && t->size <= 8)) return;
  for (int d = view->ndim++; d > 0; d--) {
    view->shape[d] = view->shape[d - 1];
    view->strides[d] = view->strides[d - 1];
  }
  view->shape[0] = view->strides[0] = 1;
}

static void choose_slab(track *t) {
  const loop_view *view = &t->view;
  t->slab = view->shape[0];
  t->slab_dim = 1;
  if (view->strides[0] == 0) return; /* fills must go in order */
  while (t->slab_dim < view->ndim - 1 && view->shape[t->slab_dim] < SHORT_DIM &&
         t->slab * view->shape[t->slab_dim] <= MAX_SLAB)
    t->slab *= view->shape[t->slab_dim++];
}

/* The outermost broadcast dim whose period fits the buffer, if it lasts long enough to pay. */
static void choose_period(track *t) {
  const loop_view *view = &t->view;
  t->span = 0;
  t->repeated = NULL;
  for (int64_t d = 0, inner = 1; d < view->ndim && inner <= t->pace.window;
       inner *= view->shape[d++]) {
    if (view->strides[d] != 0 || inner * view->shape[d] < 2 * inner + t->pace.window) continue;
    t->period = inner;
    t->span = inner * view->shape[d];
  }
}

static void choose_prefetch(track *t) {
  const loop_view *view = &t->view;
  if (view->strides[0] == 0) return; /* few bytes, which the hardware keeps up with */
  int64_t run_bytes = view->shape[0] * t->size, extent = run_bytes;
  int64_t step = t->slab_dim < view->ndim ? view->strides[t->slab_dim] * t->size : 0;
  if (run_bytes >= PREFETCH_BYTES || step == 0) {
    t->ahead = PREFETCH_BYTES;
    t->gap = step ? step - run_bytes : 0;
    return;
  }
  for (int d = 1; d < t->slab_dim; d++)
    extent += (view->shape[d] - 1) * llabs(view->strides[d]) * t->size;
  if (!track_has_long_runs(t) && extent <= step && step <= t->slab * t->size + CACHE_LINE) {
    t->group_span = ext_ceil_div(LANES * step, t->slab);
    t->ahead = t->pace.window / LANES * t->group_span + PREFETCH_BYTES / 2;
  } else {
    t->ahead = step * ext_ceil_div(PREFETCH_BYTES, ext_min(llabs(step), run_bytes + CACHE_LINE));
  }
}

void track_open(track *t, const loop_plan *plan, int operand, loop_pace pace, bool prefetches) {
  loop_view_of(plan, operand, &t->view);
  t->size = dtype_table[t->view.dtype].size;
  t->half = ext_computing_dtype(t->view.dtype) != t->view.dtype ? t->view.dtype : EXT_NO_DTYPE;
  t->begin = t->end = t->ahead = t->gap = t->group_span = 0;
  t->streams = false;
  t->pace = pace;
  start_with_run(t);
  choose_slab(t);
  choose_period(t);
  if (prefetches) choose_prefetch(t);
}

static void set_window(track *t, char *base, int64_t begin, int64_t end, int64_t step) {
  t->base = base;
  t->begin = begin;
  t->end = end;
  t->step = step;
  t->staged = base == t->raw;
}

void track_find_run(track *t, int64_t index) {
  int64_t left = 0;
  char *data = t->view.strides[0] == 1 ? track_locate(t, index, &left) : NULL;
  set_window(t, data, index, index + left, t->size);
  if (!t->streams || t->view.ndim == 1) return;
  /* The lines at the ends of a run may be shared, and those are stored through the cache. */
  char *end = data + left * t->size,
       *next = end + (t->view.strides[1] - t->view.shape[0]) * t->size;
  if ((uintptr_t)end % CACHE_LINE) __builtin_prefetch(end);
  if ((uintptr_t)next % CACHE_LINE) __builtin_prefetch(next);
}

/* Repeats the first `have` bytes until there are `want`. */
static void repeat(char *bytes, int64_t have, int64_t want) {
  for (; have < want; have *= 2) memcpy(bytes + have, bytes, (size_t)ext_min(have, want - have));
}

static void widen_staged(track *t, int64_t count) {
  if (t->half) widen(t->half, t->wide, t->raw, count);
}

/* A scalar, or a short row that is broadcast, is staged once for as long as it repeats. */
static bool fetch_repeats(track *t, int64_t index) {
  bool same_span = t->repeated && index >= t->span_begin && index < t->span_begin + t->span;
  int64_t begin = same_span ? t->span_begin : index - index % t->span, end = begin + t->span;
  if (index + LANES > end) return false;

  int64_t staged = t->period == 1 ? t->pace.chunk : t->period + t->pace.window, left;
  const char *source = same_span ? t->repeated : track_locate(t, begin, &left);
  if (source != t->repeated) {
    int64_t read = t->period == 1 ? staged : t->period;
    track_move(t, false, begin, read, t->raw);
    repeat(t->raw, read * t->size, staged * t->size);
    widen_staged(t, staged);
  }
  t->repeated = source;
  t->span_begin = begin;
  if (t->period == 1) {
    set_window(t, t->raw, begin, end, 0);
  } else {
    begin = index - (index - begin) % t->period;
    set_window(t, t->raw, begin, ext_min(end, begin + staged), t->size);
  }
  return true;
}

static void stage(track *t, int64_t begin, int64_t end) {
  track_move(t, false, begin, end - begin, t->raw);
  set_window(t, t->raw, begin, end, t->size);
  t->repeated = NULL;
}

void track_fetch(track *t, int64_t index, int64_t limit) {
  if (t->span && fetch_repeats(t, index)) return;
  int64_t begin = index, end = index + LANES;
  if (track_has_long_runs(t)) {
    track_find_run(t, index); /* only the seams between long runs are staged */
    if (end <= t->end) return;
  } else if (!t->span) {
    end = ext_min(index + t->pace.window, limit);
    if (t->slab > 1 && t->slab <= t->pace.window / 4) { /* whole slabs are one loop */
      begin -= begin % t->slab;
      end = ext_ceil_div(end, t->slab) * t->slab;
    }
  }
  stage(t, begin, end);
  widen_staged(t, end - begin);
}

void track_fetch_tail(track *t, int64_t index, int64_t count) {
  int64_t padded = pad_to_lanes(count);
  stage(t, index, index + count);
  repeat(t->raw + (count - 1) * t->size, t->size, (padded - count + 1) * t->size);
  widen_staged(t, padded);
}

void track_write(track *t, int64_t index, int64_t count, const char *values, bool are_raw) {
  ext_dtype narrowed = are_raw ? EXT_NO_DTYPE : t->half;
  int64_t bytes = count * t->size, stored = 0;
  char *to = track_holds(t, index, count) ? track_at(t, index) : NULL;
  if (to) {
    stored = bytes & -CACHE_LINE;
    store(narrowed, t->streams && (uintptr_t)to % CACHE_LINE == 0, to, values, stored);
    if (stored == bytes) return;
  }
  const char *rest = values + stored;
  if (narrowed) {
    store(narrowed, false, t->raw, values + 2 * stored, bytes - stored);
    rest = t->raw;
  }
  if (to) {
    memmove(to + stored, rest, (size_t)(bytes - stored));
  } else {
    track_move(t, true, index, count, (char *)rest);
  }
}
