/* One pass of a summed gradient on the CPU. The terms go through a buffer that stays in the cache.
 *
 * An item of work is a tile of columns in one chunk. Its `depth` rows of running sums are those
 * that a GPU keeps in as many threads, so the additions come in the same order. */
#include <stdlib.h>

#include "base/dtype.h"
#include "loop/gradient.h"
#include "loop/walk.h"

enum {
  PIECE_BYTES = 8192,     /* of terms, which stay in the L1 cache until they are added */
  MAX_TILE_BYTES = 16384, /* long enough to stream, with its running sums in the L2 cache */
  MIN_TILE_BYTES = 2048,  /* narrower tiles are only for giving each thread some */
  STRIP_VECTORS = 4,      /* of running sums, which hide the latency of an add */
  ITEMS_PER_THREAD = 4,   /* so that one more for some threads costs little */
};

typedef struct tiling {
  const gradient_pass *pass;
  loop_work work;
  int64_t size;  /* of a term, in bytes */
  int64_t piece; /* terms that are added at once */
  int64_t columns, tiles;
} tiling;

typedef struct worker {
  /* The sums of successive items follow one another, and are rounded and stored together. */
  track sums;
  int64_t first_sum, sum_count;

  /* `terms` holds those from `first_term` up to `next_term`, and may run ahead to `last_term`. */
  char *terms;
  int64_t first_term, next_term, last_term;

  char *running;
  tiling tiling;
  walker walker;
} worker;

EXT_INLINE ext_u32v load(const char *from) {
  return (ext_u32v)ext_f32v_load(from, EXT_FLOAT32, 0, EXT_F32_LANES);
}

EXT_INLINE ext_u32v add(bool in_doubles, ext_u32v a, ext_u32v b) {
  return in_doubles ? (ext_u32v)((ext_f64v)a + (ext_f64v)b) : (ext_u32v)((ext_f32v)a + (ext_f32v)b);
}

/* Zeros change no sum, which starts at +0 and so is never -0. */
EXT_INLINE ext_u32v load_before(const char *from, int64_t offset, int64_t end) {
  __extension__ static const int32_t masks[128] = {[0 ... 63] = -1};
  return load(from + offset) & load((const char *)&masks[64] - end + offset);
}

EXT_INLINE void save(char *to, ext_u32v vector) { memcpy(to, &vector, sizeof vector); }

EXT_INLINE void add_strips(bool in_doubles, int64_t vectors, bool fresh, char *sums,
                           int64_t row_bytes, const char *terms, int64_t bytes) {
  const int64_t strip = vectors * EXT_VECTOR_BYTES;
  const int64_t width = fresh ? row_bytes : ext_min(row_bytes, bytes);
  for (int64_t column = 0; column < width; column += strip) {
    ext_u32v sum[STRIP_VECTORS];
    for (int64_t k = 0; k < vectors; k++)
      sum[k] = fresh ? (ext_u32v){0} : load(sums + column + k * EXT_VECTOR_BYTES);
    int64_t at = column;
    for (; at + strip <= bytes; at += row_bytes) {
      for (int64_t k = 0; k < vectors; k++)
        sum[k] = add(in_doubles, sum[k], load(terms + at + k * EXT_VECTOR_BYTES));
    }
    for (; at < bytes; at += row_bytes) {
      for (int64_t k = 0; k < vectors; k++)
        sum[k] = add(in_doubles, sum[k], load_before(terms + at, k * EXT_VECTOR_BYTES, bytes - at));
    }
    for (int64_t k = 0; k < vectors; k++) save(sums + column + k * EXT_VECTOR_BYTES, sum[k]);
  }
}

/* Adds `bytes` of terms, in rows of `row_bytes`, to one row of sums, or if it is `fresh` to zeros.
 */
EXT_INLINE void add_rows(bool in_doubles, bool fresh, char *sums, int64_t row_bytes,
                         const char *terms, int64_t bytes) {
  if (row_bytes <= EXT_VECTOR_BYTES) {
    add_strips(in_doubles, 1, fresh, sums, row_bytes, terms, bytes);
  } else {
    add_strips(in_doubles, STRIP_VECTORS, fresh, sums, row_bytes, terms, bytes);
  }
}

EXT_INLINE void add_pack(bool in_doubles, char *to, const char *from) {
  typedef float floats __attribute__((vector_size(16), may_alias));
  typedef double doubles __attribute__((vector_size(16), may_alias));
  if (in_doubles) *(doubles *)to += *(const doubles *)from;
  if (!in_doubles) *(floats *)to += *(const floats *)from;
}

/* Adds the upper half of the sums to the lower, until `kept` bytes are left. Loads are no wider
 * than the stores before them, or they would wait for those to reach the cache. */
EXT_INLINE void halve(bool in_doubles, char *sums, int64_t bytes, int64_t kept) {
  for (bytes >>= 1; bytes >= ext_max(kept, EXT_VECTOR_BYTES); bytes >>= 1) {
    for (int64_t i = 0; i < bytes; i += EXT_VECTOR_BYTES)
      save(sums + i, add(in_doubles, load(sums + i), load(sums + bytes + i)));
  }
  for (; bytes >= kept && bytes % 16 == 0; bytes >>= 1) {
    for (int64_t i = 0; i < bytes; i += 16) add_pack(in_doubles, sums + i, sums + bytes + i);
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

/* Computes up to term number `wanted`, and keeps those from `index` on. */
static ext_status compute_terms(worker *w, int64_t index, int64_t wanted) {
  int64_t size = w->tiling.size, kept = w->next_term - index;
  if (kept > 0) memmove(w->terms, w->terms + (index - w->first_term) * size, (size_t)(kept * size));
  w->first_term = index;
  w->walker.terms = w->terms + kept * size;
  wanted = ext_min(w->last_term, ext_max(wanted, index + w->tiling.piece / 2));
  return walker_step(&w->walker, &w->next_term, wanted, w->last_term);
}

EXT_INLINE ext_status add_piece(bool in_doubles, bool fresh, worker *w, char *sums, int64_t row,
                                int64_t index, int64_t count) {
  const int64_t size = w->tiling.size;
  if (index + count > w->next_term) EXT_TRY(compute_terms(w, index, index + count));
  add_rows(in_doubles, fresh, sums, row * size, w->terms + (index - w->first_term) * size,
           count * size);
  return EXT_OK;
}

/* Adds `count` terms to the `row` running sums at `sums`, going round them as often as it takes. */
EXT_INLINE ext_status add_terms(bool in_doubles, worker *w, char *sums, int64_t row, int64_t index,
                                int64_t count) {
  const int64_t most = w->tiling.piece, whole_rows = row < most ? most - most % row : most;
  for (int64_t column = 0, taken; count > 0; index += taken, count -= taken) {
    taken = ext_min(count, row > most ? ext_min(most, row - column) : whole_rows);
    EXT_TRY(add_piece(in_doubles, false, w, sums + column * w->tiling.size, row, index, taken));
    column = column + taken < row ? column + taken : 0;
  }
  return EXT_OK;
}

static void flush_sums(worker *w) {
  track_find_run(&w->sums, w->first_sum);
  track_write(&w->sums, w->first_sum, w->sum_count, w->sums.wide, false);
  w->first_sum += w->sum_count;
  w->sum_count = 0;
}

/* Adds up the rows of running sums, which leaves `count`, and queues those to be stored. */
EXT_INLINE void keep_sums(bool in_doubles, worker *w, int64_t running, int64_t count) {
  const int64_t size = w->tiling.size;
  halve(in_doubles, w->running, running * size, count * size);
  for (const char *from = w->running; count > 0;) {
    int64_t taken = ext_min(count, w->walker.pace.window - w->sum_count);
    char *to = w->sums.wide + w->sum_count * size;
    if (taken * size == 4) {
      memcpy(to, from, 4);
    } else {
      for (int64_t i = 0; i < taken * size; i += EXT_VECTOR_BYTES) save(to + i, load(from + i));
    }
    from += taken * size;
    count -= taken;
    w->sum_count += taken;
    if (w->sum_count == w->walker.pace.window) flush_sums(w);
  }
}

/* For items that are whole segments, and short, so that what each costs to start would tell. */
EXT_INLINE ext_status sum_segments(bool in_doubles, worker *w, int64_t begin, int64_t end) {
  const ext_loop_cut *cut = &w->tiling.pass->cut;
  const int64_t length = cut->length, row = cut->depth * cut->width;
  const int64_t sums = cut->sums_rows ? 1 : cut->width;
  for (int64_t index = begin * length; index < end * length; index += length) {
    EXT_TRY(add_piece(in_doubles, true, w, w->running, row, index, length));
    keep_sums(in_doubles, w, row, sums);
  }
  return EXT_OK;
}

EXT_INLINE ext_status sum_tile(bool in_doubles, worker *w, int64_t segment, int64_t chunk,
                               int64_t column) {
  const ext_loop_cut *cut = &w->tiling.pass->cut;
  const int64_t size = w->tiling.size, columns = ext_min(w->tiling.columns, cut->width - column);
  const int64_t first_row = chunk * cut->chunk_rows, origin = segment * cut->length;
  const int64_t end = ext_min(cut->length, (first_row + cut->chunk_rows) * cut->width);
  memset(w->running, 0, (size_t)(cut->depth * columns * size));

  int64_t start = first_row * cut->width + column;
  if (columns == cut->width) {
    EXT_TRY(
        add_terms(in_doubles, w, w->running, cut->depth * columns, origin + start, end - start));
  } else {
    w->walker.skip = cut->width - columns;
    for (int64_t row = first_row; start < end; row++, start += cut->width) {
      int64_t count = ext_min(columns, end - start);
      w->next_term = origin + start;
      w->last_term = w->next_term + count;
      EXT_TRY(add_terms(in_doubles, w, w->running + (row & (cut->depth - 1)) * columns * size,
                        columns, origin + start, count));
    }
  }
  keep_sums(in_doubles, w, cut->depth * columns, cut->sums_rows ? 1 : columns);
  return EXT_OK;
}

/* The flat index at which a chunk starts, counting the chunks of all segments. */
static int64_t start_of_chunk(const ext_loop_cut *cut, int64_t chunk) {
  return chunk / cut->chunks * cut->length + chunk % cut->chunks * cut->chunk_rows * cut->width;
}

EXT_INLINE ext_status sum_items(bool in_doubles, worker *w, int64_t begin, int64_t end) {
  const ext_loop_cut *cut = &w->tiling.pass->cut;
  int64_t tiles = w->tiling.tiles, columns = w->tiling.columns;
  int64_t segment = begin / tiles / cut->chunks, chunk = begin / tiles % cut->chunks;
  int64_t column = begin % tiles * columns;
  w->first_term = w->next_term = start_of_chunk(cut, begin / tiles);
  w->last_term = start_of_chunk(cut, end / tiles);
  w->first_sum = cut->sums_rows ? begin : begin / tiles * cut->width + column;
  w->sum_count = 0;
  if (tiles == 1 && cut->chunks == 1 && cut->length <= w->tiling.piece)
    return sum_segments(in_doubles, w, begin, end);
  for (int64_t item = begin; item < end; item++) {
    EXT_TRY(sum_tile(in_doubles, w, segment, chunk, column));
    column += columns;
    if (column < cut->width) continue;
    column = 0;
    chunk = chunk + 1 < cut->chunks ? chunk + 1 : 0;
    segment += chunk == 0;
  }
  return EXT_OK;
}

static ext_status run_items(int64_t begin, int64_t end, void *context) {
  _Alignas(CACHE_LINE) char terms[PIECE_BYTES + 2 * WINDOW_BYTES]; /* a walk overshoots */
  worker w;
  w.terms = terms;
  w.tiling = *(const tiling *)context;
  const gradient_pass *pass = w.tiling.pass;
  int64_t running_bytes = pass->cut.depth * w.tiling.columns * w.tiling.size;
  w.running = cpu_allocate((size_t)(running_bytes + (int64_t)STRIP_VECTORS * EXT_VECTOR_BYTES));
  if (!w.running) return EXT_OUT_OF_MEMORY;

  track tracks[pass->plan->operand_count];
  w.walker = walker_open(pass->plan, &w.tiling.work, tracks);
  w.walker.term_size = w.tiling.size;
  track_open(&w.sums, pass->sums, 0, w.walker.pace, false);
  ext_dtype dtype = pass->job->dtype;
  ext_status status = dtype == EXT_FLOAT64 || dtype == EXT_COMPLEX128
                          ? sum_items(true, &w, begin, end)
                          : sum_items(false, &w, begin, end);
  if (w.sum_count > 0) flush_sums(&w);
  ext_finish_streaming();
  free(w.running);
  return status;
}

gradient_summer EXT_ISA_NAME(sum_on_cpu);

ext_status EXT_ISA_NAME(sum_on_cpu)(const gradient_pass *pass) {
  const ext_loop_cut *cut = &pass->cut;
  tiling t = {.pass = pass,
              .work = loop_work_for(pass->plan, pass->job->terms, pass->job->output_count),
              .size = dtype_table[ext_computing_dtype(pass->job->dtype)].size};
  t.piece = PIECE_BYTES / t.size;
  int64_t items, enough = (int64_t)ITEMS_PER_THREAD * ext_num_threads();
  for (int64_t bytes = MAX_TILE_BYTES;; bytes /= 2) {
    t.columns = ext_min(cut->width, bytes / t.size);
    t.tiles = ext_ceil_div(cut->width, t.columns);
    items = cut->segments * cut->chunks * t.tiles;
    if (items >= enough || bytes == MIN_TILE_BYTES) break;
  }
  return loop_share(pass->plan, items, run_items, &t);
}
