/* One pass of a summed gradient on the CPU. The terms go through a buffer that stays in the cache.
 *
 * An item of work is a tile of columns in one chunk. Its `depth` rows of running sums are those
 * that a GPU keeps in as many threads, so the additions come in the same order. */
#include <ext_tensor/isa.h>
#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "base/cpu.h"
#include "base/dtype.h"
#include "loop/gradient.h"

enum {
  GRAIN = 32768,         /* elements; less takes no longer than waking a thread */
  TERMS_BYTES = 16384,   /* enough to pay for starting a walk, and within the L1 cache */
  MAX_TILE_BYTES = 8192, /* long enough to stream, with its running sums in the L2 cache */
  MIN_TILE_BYTES = 2048, /* narrower tiles are only for giving each thread some */
  ITEMS_PER_THREAD = 2,
};

loop_walker EXT_ISA_VARIANTS(loop_walk);
loop_adder EXT_ISA_VARIANTS(loop_add_reals);

typedef struct tiling {
  const gradient_pass *pass;
  int64_t size; /* of a term, in bytes */
  int64_t columns, tiles;
} tiling;

/* A plan of which one operand is a dense buffer, that holds the indices from `origin` to `end`. */
typedef struct window {
  loop_plan plan;
  loop_operand *buffer;
  int64_t end, capacity;
} window;

typedef struct worker {
  tiling tiling;
  loop_walker *walk;
  loop_adder *add_reals;
  bool in_doubles;
  int64_t last_term; /* the end of this thread's share */
  char *running;
  window terms, sums;
} worker;

static void open_window(window *w, const loop_plan *plan, int operand_count, int operand,
                        ext_dtype dtype, char *memory) {
  w->plan.ndim = plan->ndim;
  w->plan.size = plan->size;
  w->plan.operand_count = operand_count;
  memcpy(w->plan.shape, plan->shape, sizeof plan->shape);
  memcpy(w->plan.operands, plan->operands, (size_t)operand_count * sizeof *plan->operands);
  w->buffer = &w->plan.operands[operand];
  w->buffer->data = memory;
  w->buffer->dtype = dtype;
  w->buffer->origin = w->end = 0;
  w->capacity = TERMS_BYTES / dtype_table[dtype].size;
  for (int64_t d = 0, stride = 1; d < plan->ndim; stride *= plan->shape[d++])
    w->buffer->strides[d] = stride;
}

static void add(const worker *w, char *to, const char *from, int64_t count) {
  w->add_reals(w->in_doubles, to, from, count * w->tiling.size);
}

/* Adds the terms from `index` on to `to`. If they follow one another, it computes later ones too.
 */
static ext_status add_terms(worker *w, char *to, int64_t index, int64_t count) {
  const gradient_job *job = w->tiling.pass->job;
  window *terms = &w->terms;
  while (count > 0) {
    if (index >= terms->end || index < terms->buffer->origin) {
      int64_t wanted = w->tiling.tiles == 1 ? w->last_term - index : count;
      terms->buffer->origin = index;
      terms->end = index + ext_min(wanted, terms->capacity);
      EXT_TRY(
          w->walk(&terms->plan, &(loop_work){job->body, job->context, false}, index, terms->end));
    }
    int64_t present = ext_min(count, terms->end - index);
    add(w, to, terms->buffer->data + (index - terms->buffer->origin) * w->tiling.size, present);
    to += present * w->tiling.size;
    index += present;
    count -= present;
  }
  return EXT_OK;
}

static ext_status flush_sums(worker *w) {
  window *sums = &w->sums;
  ext_status status = w->walk(&sums->plan, &(loop_work){0}, sums->buffer->origin, sums->end);
  sums->buffer->origin = sums->end;
  return status;
}

/* The sums of successive items follow one another, and are rounded and stored together. */
static ext_status keep_sums(worker *w, int64_t count) {
  window *sums = &w->sums;
  if (sums->end - sums->buffer->origin + count > sums->capacity) EXT_TRY(flush_sums(w));
  memcpy(sums->buffer->data + (sums->end - sums->buffer->origin) * w->tiling.size, w->running,
         (size_t)(count * w->tiling.size));
  sums->end += count;
  return EXT_OK;
}

static ext_status sum_tile(worker *w, int64_t segment, int64_t chunk, int64_t column) {
  const ext_loop_cut *cut = &w->tiling.pass->cut;
  int64_t size = w->tiling.size, columns = ext_min(w->tiling.columns, cut->width - column);
  int64_t rows_at_once = columns == cut->width ? cut->depth : 1;
  int64_t end_row = ext_min(cut->rows, (chunk + 1) * cut->chunk_rows);
  memset(w->running, 0, (size_t)(cut->depth * columns * size));
  for (int64_t row = chunk * cut->chunk_rows; row < end_row; row += rows_at_once) {
    int64_t start = row * cut->width + column;
    EXT_TRY(add_terms(w, w->running + (row & (cut->depth - 1)) * columns * size,
                      segment * cut->length + start,
                      ext_min(rows_at_once * columns, cut->length - start)));
  }
  int64_t sums = cut->sums_rows ? 1 : columns;
  for (int64_t half = cut->depth * columns / 2; half >= sums; half /= 2)
    add(w, w->running, w->running + half * size, half);
  return keep_sums(w, sums);
}

static ext_status sum_items(worker *w, int64_t begin, int64_t end) {
  const ext_loop_cut *cut = &w->tiling.pass->cut;
  int64_t tiles = w->tiling.tiles, columns = w->tiling.columns;
  int64_t segment = begin / tiles / cut->chunks, chunk = begin / tiles % cut->chunks;
  int64_t column = begin % tiles * columns;
  w->last_term = end / tiles / cut->chunks * cut->length +
                 end / tiles % cut->chunks * cut->chunk_rows * cut->width;
  w->sums.end = w->sums.buffer->origin =
      cut->sums_rows ? begin : begin / tiles * cut->width + column;
  for (int64_t item = begin; item < end; item++) {
    EXT_TRY(sum_tile(w, segment, chunk, column));
    column += columns;
    if (column < cut->width) continue;
    column = 0;
    chunk = chunk + 1 < cut->chunks ? chunk + 1 : 0;
    segment += chunk == 0;
  }
  return flush_sums(w);
}

static ext_status run_items(int64_t begin, int64_t end, void *context) {
  worker w;
  w.tiling = *(const tiling *)context;
  const gradient_pass *pass = w.tiling.pass;
  ext_dtype dtype = ext_computing_dtype(pass->job->dtype);
  _Alignas(CACHE_LINE) char terms[TERMS_BYTES], sums[TERMS_BYTES];
  w.walk = EXT_ISA_PICK(loop_walk);
  w.add_reals = EXT_ISA_PICK(loop_add_reals);
  w.in_doubles = dtype == EXT_FLOAT64 || dtype == EXT_COMPLEX128;
  open_window(&w.terms, pass->plan, 1 + pass->job->input_count, 0, dtype, terms);
  open_window(&w.sums, pass->sums, 2, 1, dtype, sums);
  w.running = cpu_allocate((size_t)(pass->cut.depth * w.tiling.columns * w.tiling.size));
  ext_status status = w.running ? sum_items(&w, begin, end) : EXT_OUT_OF_MEMORY;
  free(w.running);
  return status;
}

ext_status gradient_pass_on_cpu(const gradient_pass *pass) {
  const ext_loop_cut *cut = &pass->cut;
  tiling t = {.pass = pass, .size = dtype_table[ext_computing_dtype(pass->job->dtype)].size};
  int64_t items, enough = (int64_t)ITEMS_PER_THREAD * ext_num_threads();
  for (int64_t bytes = MAX_TILE_BYTES;; bytes /= 2) {
    t.columns = ext_min(cut->width, bytes / t.size);
    t.tiles = ext_ceil_div(cut->width, t.columns);
    items = cut->segments * cut->chunks * t.tiles;
    if (items >= enough || bytes == MIN_TILE_BYTES) break;
  }
  return ext_parallel_for(items, GRAIN / ext_ceil_div(pass->plan->size, items), run_items, &t);
}
