/* One pass of a summed gradient on the CPU. The buffered loop computes terms into a buffer that
 * stays in the L1 cache, and they are added from there.
 *
 * Threads share "items" of work. An item is one column tile of one chunk (see ext_loop_cut). It has
 * `depth` rows of accumulators, which are those that a GPU keeps in as many threads, so the
 * additions come in the same order. With a depth of 2:
 *
 *   rows 0, 2, 4, ... of the tile  ->  accumulators[0] --+--> the item's sums
 *   rows 1, 3, 5, ... of the tile  ->  accumulators[1] --+
 *
 * Complex numbers are added as pairs of reals, so `in_doubles` is all that the additions need to
 * know of the dtype. It is a constant wherever it is passed. */
#include <stdlib.h>

#include "base/dtype.h"
#include "loop/buffered.h"
#include "loop/gradient.h"

enum {
  TERM_BUFFER_BYTES = 8192, /* of terms that are computed and then added, within the L1 cache */
  MAX_TILE_BYTES = 16384,   /* a tile's width: long reads, with its accumulators in the L2 cache */
  MIN_TILE_BYTES = 2048,    /* tiles get narrower, down to this, to give every thread some */
  REGISTER_VECTORS = 4,     /* of independent accumulators, which hide the latency of an add */
  ITEMS_PER_THREAD = 4,     /* at least, so that one more item for some threads costs little */
};

/* How a pass is divided into items. */
typedef struct item_layout {
  const gradient_pass *pass;
  cpu_work work;
  int64_t size;           /* of a term, in bytes */
  int64_t buffer_length;  /* the most terms that are added at once */
  int64_t columns, tiles; /* the width of a tile, and how many of them make a row */
} item_layout;

/* One thread's state. */
typedef struct thread_state {
  /* The sums of successive items have successive indices. So `sum_count` of them, from `first_sum`
   * on, are queued in the cursor's `widened` buffer, to be rounded and stored together. */
  operand_cursor sums;
  int64_t first_sum, sum_count;

  /* Holds the terms at the flat indices [first_term, next_term). Terms may be computed ahead of
   * need, but not from `last_term` on. */
  char *terms;
  int64_t first_term, next_term, last_term;

  char *accumulators;
  item_layout items;
  loop_iterator iterator;
} thread_state;

EXT_INLINE ext_u32v load(const char *from) {
  return (ext_u32v)ext_f32v_load(from, EXT_FLOAT32, 0, EXT_F32_LANES);
}

EXT_INLINE ext_u32v add(bool in_doubles, ext_u32v a, ext_u32v b) {
  return in_doubles ? (ext_u32v)((ext_f64v)a + (ext_f64v)b) : (ext_u32v)((ext_f32v)a + (ext_f32v)b);
}

/* Loads a vector at `from + offset`, with zeros from `from + end` on. Adding those changes no sum,
 * since a sum starts at +0 and so is never -0. */
EXT_INLINE ext_u32v load_before(const char *from, int64_t offset, int64_t end) {
  __extension__ static const int32_t masks[128] = {[0 ... 63] = -1};
  return load(from + offset) & load((const char *)&masks[64] - end + offset);
}

EXT_INLINE void store(char *to, ext_u32v vector) { memcpy(to, &vector, sizeof vector); }

/* add_rows, with `vectors` vectors of sums at a time held in registers while it goes down the
 * rows. */
EXT_INLINE void add_rows_in_registers(bool in_doubles, int64_t vectors, bool from_zero, char *sums,
                                      int64_t row_bytes, const char *terms, int64_t bytes) {
  const int64_t held_bytes = vectors * EXT_VECTOR_BYTES;
  const int64_t width = from_zero ? row_bytes : ext_min(row_bytes, bytes);
  for (int64_t column = 0; column < width; column += held_bytes) {
    ext_u32v sum[REGISTER_VECTORS];
    for (int64_t k = 0; k < vectors; k++)
      sum[k] = from_zero ? (ext_u32v){0} : load(sums + column + k * EXT_VECTOR_BYTES);
    int64_t at = column;
    for (; at + held_bytes <= bytes; at += row_bytes) {
      for (int64_t k = 0; k < vectors; k++)
        sum[k] = add(in_doubles, sum[k], load(terms + at + k * EXT_VECTOR_BYTES));
    }
    for (; at < bytes; at += row_bytes) {
      for (int64_t k = 0; k < vectors; k++)
        sum[k] = add(in_doubles, sum[k], load_before(terms + at, k * EXT_VECTOR_BYTES, bytes - at));
    }
    for (int64_t k = 0; k < vectors; k++) store(sums + column + k * EXT_VECTOR_BYTES, sum[k]);
  }
}

/* Adds `bytes` of terms, in rows of `row_bytes`, to one row of sums. The last row may be partial.
 * With `from_zero`, what `sums` held is ignored. */
EXT_INLINE void add_rows(bool in_doubles, bool from_zero, char *sums, int64_t row_bytes,
                         const char *terms, int64_t bytes) {
  if (row_bytes <= EXT_VECTOR_BYTES) {
    add_rows_in_registers(in_doubles, 1, from_zero, sums, row_bytes, terms, bytes);
  } else {
    add_rows_in_registers(in_doubles, REGISTER_VECTORS, from_zero, sums, row_bytes, terms, bytes);
  }
}

EXT_INLINE void add_16_bytes(bool in_doubles, char *to, const char *from) {
  typedef float floats __attribute__((vector_size(16), may_alias));
  typedef double doubles __attribute__((vector_size(16), may_alias));
  if (in_doubles) *(doubles *)to += *(const doubles *)from;
  if (!in_doubles) *(floats *)to += *(const floats *)from;
}

/* A tree reduction: folds the upper part of the sums onto an equal lower part, until `kept` bytes
 * are left. Loads are no wider than the stores before them, since store forwarding would fail, and
 * they would wait for those to reach the cache. */
EXT_INLINE void tree_reduce(bool in_doubles, char *sums, int64_t bytes, int64_t kept) {
  for (bytes >>= 1; bytes >= ext_max(kept, EXT_VECTOR_BYTES); bytes >>= 1) {
    for (int64_t i = 0; i < bytes; i += EXT_VECTOR_BYTES)
      store(sums + i, add(in_doubles, load(sums + i), load(sums + bytes + i)));
  }
  for (; bytes >= kept && bytes % 16 == 0; bytes >>= 1) {
    for (int64_t i = 0; i < bytes; i += 16) add_16_bytes(in_doubles, sums + i, sums + bytes + i);
  }
  if (!in_doubles && bytes == 8 && kept == 4) {
    float *four = (float *)sums;
    four[0] = (four[0] + four[2]) + (four[1] + four[3]);
    return;
  }
  for (; bytes >= kept; bytes >>= 1) {
    for (char *to = sums; to < sums + bytes; to += in_doubles ? 8 : 4) {
      if (in_doubles) *(double *)to += *(double *)(to + bytes);
      if (!in_doubles) *(float *)to += *(float *)(to + bytes);
    }
  }
}

/* Computes the terms up to flat index `wanted` or further, and drops those before `index`. */
static ext_status compute_terms(thread_state *thread, int64_t index, int64_t wanted) {
  int64_t size = thread->items.size, kept = thread->next_term - index;
  if (kept > 0)
    memmove(thread->terms, thread->terms + (index - thread->first_term) * size,
            (size_t)(kept * size));
  thread->first_term = index;
  thread->iterator.terms = thread->terms + kept * size;
  wanted = ext_min(thread->last_term, ext_max(wanted, index + thread->items.buffer_length / 2));
  return iterator_advance(&thread->iterator, &thread->next_term, wanted, thread->last_term);
}

/* Adds a buffer of terms or less, from flat index `index` on, to a row of `row` accumulators. */
EXT_INLINE ext_status add_buffered_terms(bool in_doubles, bool from_zero, thread_state *thread,
                                         char *sums, int64_t row, int64_t index, int64_t count) {
  const int64_t size = thread->items.size;
  if (index + count > thread->next_term) EXT_TRY(compute_terms(thread, index, index + count));
  add_rows(in_doubles, from_zero, sums, row * size,
           thread->terms + (index - thread->first_term) * size, count * size);
  return EXT_OK;
}

/* Adds any number of terms to the `row` accumulators at `sums`, starting again at the first
 * accumulator after the last. */
EXT_INLINE ext_status add_terms(bool in_doubles, thread_state *thread, char *sums, int64_t row,
                                int64_t index, int64_t count) {
  const int64_t most = thread->items.buffer_length,
                whole_rows = row < most ? most - most % row : most;
  for (int64_t column = 0, taken; count > 0; index += taken, count -= taken) {
    taken = ext_min(count, row > most ? ext_min(most, row - column) : whole_rows);
    EXT_TRY(add_buffered_terms(in_doubles, false, thread, sums + column * thread->items.size, row,
                               index, taken));
    column = column + taken < row ? column + taken : 0;
  }
  return EXT_OK;
}

/* Stores the queued sums. */
static void flush_sums(thread_state *thread) {
  cursor_seek_span(&thread->sums, thread->first_sum);
  cursor_write(&thread->sums, thread->first_sum, thread->sum_count, thread->sums.widened, false);
  thread->first_sum += thread->sum_count;
  thread->sum_count = 0;
}

/* Reduces an item's `accumulators` values to its `count` sums, and queues those to be stored. */
EXT_INLINE void finish_item(bool in_doubles, thread_state *thread, int64_t accumulators,
                            int64_t count) {
  const int64_t size = thread->items.size;
  tree_reduce(in_doubles, thread->accumulators, accumulators * size, count * size);
  for (const char *from = thread->accumulators; count > 0;) {
    int64_t taken = ext_min(count, thread->iterator.lengths.window - thread->sum_count);
    char *to = thread->sums.widened + thread->sum_count * size;
    if (taken * size == 4) {
      memcpy(to, from, 4);
    } else {
      for (int64_t i = 0; i < taken * size; i += EXT_VECTOR_BYTES) store(to + i, load(from + i));
    }
    from += taken * size;
    count -= taken;
    thread->sum_count += taken;
    if (thread->sum_count == thread->iterator.lengths.window) flush_sums(thread);
  }
}

/* A quicker loop for items that are whole segments, and so short that sum_tile's set-up would take
 * a noticeable share of the time. */
EXT_INLINE ext_status sum_segments(bool in_doubles, thread_state *thread, int64_t begin,
                                   int64_t end) {
  const ext_loop_cut *order = &thread->items.pass->order;
  const int64_t length = order->length, row = order->depth * order->width;
  const int64_t sums = order->sums_rows ? 1 : order->width;
  for (int64_t index = begin * length; index < end * length; index += length) {
    EXT_TRY(add_buffered_terms(in_doubles, true, thread, thread->accumulators, row, index, length));
    finish_item(in_doubles, thread, row, sums);
  }
  return EXT_OK;
}

/* Sums one item. */
EXT_INLINE ext_status sum_tile(bool in_doubles, thread_state *thread, int64_t segment,
                               int64_t chunk, int64_t column) {
  const ext_loop_cut *order = &thread->items.pass->order;
  const int64_t size = thread->items.size,
                columns = ext_min(thread->items.columns, order->width - column);
  const int64_t first_row = chunk * order->chunk_rows, origin = segment * order->length;
  const int64_t end = ext_min(order->length, (first_row + order->chunk_rows) * order->width);
  memset(thread->accumulators, 0, (size_t)(order->depth * columns * size));

  int64_t start = first_row * order->width + column;
  /* If the tile has whole rows, its terms are consecutive. Otherwise each row is a range of its
   * own. */
  if (columns == order->width) {
    EXT_TRY(add_terms(in_doubles, thread, thread->accumulators, order->depth * columns,
                      origin + start, end - start));
  } else {
    thread->iterator.skip = order->width - columns;
    for (int64_t row = first_row; start < end; row++, start += order->width) {
      int64_t count = ext_min(columns, end - start);
      thread->next_term = origin + start;
      thread->last_term = thread->next_term + count;
      EXT_TRY(add_terms(in_doubles, thread,
                        thread->accumulators + (row & (order->depth - 1)) * columns * size, columns,
                        origin + start, count));
    }
  }
  finish_item(in_doubles, thread, order->depth * columns, order->sums_rows ? 1 : columns);
  return EXT_OK;
}

/* The flat index at which a chunk starts, counting the chunks of all segments. */
static int64_t start_of_chunk(const ext_loop_cut *order, int64_t chunk) {
  return chunk / order->chunks * order->length +
         chunk % order->chunks * order->chunk_rows * order->width;
}

EXT_INLINE ext_status sum_items(bool in_doubles, thread_state *thread, int64_t begin, int64_t end) {
  const ext_loop_cut *order = &thread->items.pass->order;
  int64_t tiles = thread->items.tiles, columns = thread->items.columns;
  int64_t segment = begin / tiles / order->chunks, chunk = begin / tiles % order->chunks;
  int64_t column = begin % tiles * columns;
  thread->first_term = thread->next_term = start_of_chunk(order, begin / tiles);
  thread->last_term = start_of_chunk(order, end / tiles);
  thread->first_sum = order->sums_rows ? begin : begin / tiles * order->width + column;
  thread->sum_count = 0;
  if (tiles == 1 && order->chunks == 1 && order->length <= thread->items.buffer_length)
    return sum_segments(in_doubles, thread, begin, end);
  for (int64_t item = begin; item < end; item++) {
    EXT_TRY(sum_tile(in_doubles, thread, segment, chunk, column));
    column += columns;
    if (column < order->width) continue;
    column = 0;
    chunk = chunk + 1 < order->chunks ? chunk + 1 : 0;
    segment += chunk == 0;
  }
  return EXT_OK;
}

static ext_status run_items(int64_t begin, int64_t end, void *context) {
  _Alignas(
      CACHE_LINE) char terms[TERM_BUFFER_BYTES + 2 * WINDOW_BYTES]; /* the iterator overshoots */
  thread_state thread;
  thread.terms = terms;
  thread.items = *(const item_layout *)context;
  const gradient_pass *pass = thread.items.pass;
  int64_t accumulator_bytes = pass->order.depth * thread.items.columns * thread.items.size;
  thread.accumulators =
      cpu_allocate((size_t)(accumulator_bytes + (int64_t)REGISTER_VECTORS * EXT_VECTOR_BYTES));
  if (!thread.accumulators) return EXT_OUT_OF_MEMORY;

  operand_cursor cursors[pass->plan->operand_count];
  thread.iterator = iterator_open(pass->plan, &thread.items.work, cursors);
  thread.iterator.term_size = thread.items.size;
  cursor_open(&thread.sums, pass->sums, 0, thread.iterator.lengths, false);
  ext_dtype dtype = pass->request->dtype;
  ext_status status = dtype == EXT_FLOAT64 || dtype == EXT_COMPLEX128
                          ? sum_items(true, &thread, begin, end)
                          : sum_items(false, &thread, begin, end);
  if (thread.sum_count > 0) flush_sums(&thread);
  ext_finish_streaming();
  free(thread.accumulators);
  return status;
}

gradient_pass_runner EXT_ISA_NAME(gradient_sum_on_cpu);

ext_status EXT_ISA_NAME(gradient_sum_on_cpu)(const gradient_pass *pass) {
  const ext_loop_cut *order = &pass->order;
  item_layout layout = {
      .pass = pass,
      .work = cpu_work_for(pass->plan, pass->request->terms, pass->request->output_count),
      .size = dtype_table[ext_computing_dtype(pass->request->dtype)].size};
  layout.buffer_length = TERM_BUFFER_BYTES / layout.size;
  int64_t items, enough = (int64_t)ITEMS_PER_THREAD * ext_num_threads();
  for (int64_t bytes = MAX_TILE_BYTES;; bytes /= 2) {
    layout.columns = ext_min(order->width, bytes / layout.size);
    layout.tiles = ext_ceil_div(order->width, layout.columns);
    items = order->segments * order->chunks * layout.tiles;
    if (items >= enough || bytes == MIN_TILE_BYTES) break;
  }
  return loop_parallel_for(pass->plan, items, run_items, &layout);
}
