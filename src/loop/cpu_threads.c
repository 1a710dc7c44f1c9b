/* Shares a loop among threads: in flat ranges, in rows, or in tiles if an input is transposed. */
#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "base/cpu.h"
#include "base/dtype.h"
#include "loop/loop.h"

enum {
  UNIT = EXT_POINTWISE_LANES, /* threads split at multiples */

  /* Elements for one thread, at most, until all have some. Less takes no longer than waking one. It
   * is also PyTorch's rule, so each thread finds in its cache what it had in the op before. */
  GRAIN = 32768,

  STREAM_BYTES = 12 << 20,  /* outputs this large would not stay in the cache anyway */
  UNCACHED_BYTES = 6 << 20, /* a smaller operand may be there, and prefetching would only cost */

  TILE_BYTES = 256 << 10,  /* of a transposed input, so that its copy stays in the L2 cache */
  TILE_COLUMN_BYTES = 256, /* that input comes in pieces this long, and the others in longer ones */
  WHOLE_ROW = 2048,        /* elements; cutting a ragged row would leave many partial cache lines */
  TILES_PER_THREAD = 8,    /* or smaller tiles, since one more for some threads must cost little */
  MIN_TILE = 1024,         /* elements; less does not pay for starting a walk */
  MIN_TILE_ROW_BYTES = 16, /* less has no room for the squares that are transposed */
};

loop_walker EXT_ISA_VARIANTS(loop_walk);
loop_rows_test EXT_ISA_VARIANTS(loop_suits_rows);
loop_rows_runner EXT_ISA_VARIANTS(loop_run_rows);
loop_transposer EXT_ISA_VARIANTS(loop_transpose);

typedef struct job {
  const loop_plan *plan;
  loop_work work;
  int64_t tile_columns, tile_rows, tiles_across, tiles_down;
  int64_t buffer_bytes; /* for one input's part of a tile */
} job;

ext_status loop_share(const loop_plan *plan, int64_t items, ext_range_body *body, void *context) {
  if (plan->size <= GRAIN) return body(0, items, context);
  return ext_parallel_for(items, items / ext_ceil_div(plan->size, GRAIN), body, context);
}

static ext_status run_units(int64_t begin, int64_t end, void *context) {
  const job *j = context;
  return EXT_ISA_PICK(loop_walk)(j->plan, &j->work, begin * UNIT,
                                 ext_min(end * UNIT, j->plan->size));
}

static int input_count(const job *j) { return j->plan->operand_count - j->work.output_count; }

static bool is_transposed(const loop_operand *in, int dim) {
  return in->strides[dim] != 0 && llabs(in->strides[dim]) < llabs(in->strides[0]);
}

/* The dim along which an input that is strided in dim 0 takes its shortest steps, or else 0. */
static int dim_of_rows(const job *j) {
  for (int i = 1; i <= input_count(j); i++) {
    const loop_operand *in = &j->plan->operands[i];
    int best = 0;
    for (int d = 1; d < j->plan->ndim; d++) {
      if (is_transposed(in, d) && llabs(in->strides[d]) < llabs(in->strides[best])) best = d;
    }
    if (best) return best;
  }
  return 0;
}

/* Makes `tile` the two-dim loop over tile number `number`. */
static void cut_tile(const job *j, int64_t number, loop_plan *tile) {
  const loop_plan *plan = j->plan;
  int64_t start[LOOP_MAX_NDIM] = {number % j->tiles_across * j->tile_columns,
                                  number / j->tiles_across % j->tiles_down * j->tile_rows};
  number /= j->tiles_across * j->tiles_down;
  for (int d = 2; d < plan->ndim; d++) {
    start[d] = number % plan->shape[d];
    number /= plan->shape[d];
  }
  loop_start(tile, 2,
             (int64_t[]){ext_min(j->tile_rows, plan->shape[1] - start[1]),
                         ext_min(j->tile_columns, plan->shape[0] - start[0])});
  for (int i = 0; i < plan->operand_count; i++) {
    loop_operand *operand = &tile->operands[tile->operand_count++];
    *operand = plan->operands[i];
    for (int d = 0; d < plan->ndim; d++) {
      operand->data += start[d] * operand->strides[d] * dtype_table[operand->dtype].size;
    }
  }
}

/* Copies an input's part of a tile into `buffer`, row by row, and points the operand there. Long
 * rows are kept off a power of two apart, so that they use different sets of the cache. */
static void stage_transposed(char *buffer, loop_operand *in, int64_t columns, int64_t rows) {
  int64_t size = dtype_table[in->dtype].size, pitch = columns;
  if (columns * size % 512 == 0) pitch += CACHE_LINE / size;
  EXT_ISA_PICK(loop_transpose)(buffer, pitch, in, columns, rows);
  in->data = buffer;
  in->strides[0] = 1;
  in->strides[1] = pitch;
}

static ext_status run_tiles(int64_t begin, int64_t end, void *context) {
  const job *j = context;
  char *buffers = cpu_allocate((size_t)(input_count(j) * j->buffer_bytes));
  ext_status status = buffers ? EXT_OK : EXT_OUT_OF_MEMORY;
  for (int64_t number = begin; number < end && status == EXT_OK; number++) {
    loop_plan tile;
    cut_tile(j, number, &tile);
    loop_work work = j->work;
    for (int i = 1; i <= input_count(j); i++) {
      if (!is_transposed(&tile.operands[i], 1)) continue;
      stage_transposed(buffers + (i - 1) * j->buffer_bytes, &tile.operands[i], tile.shape[0],
                       tile.shape[1]);
      work.prefetched &= ~(1U << i);
    }
    status = EXT_ISA_PICK(loop_walk)(&tile, &work, 0, tile.size);
  }
  free(buffers);
  return status;
}

/* A multiple of `unit`, or the whole, that cuts `size` evenly into parts of about `most`. */
static int64_t even_part(int64_t size, int64_t most, int64_t unit) {
  int64_t part = ext_ceil_div(size, ext_ceil_div(size, most));
  return ext_min(size, ext_ceil_div(part, unit) * unit);
}

static ext_status run_in_tiles(job *j) {
  const loop_plan *plan = j->plan;
  int64_t widest = 1, width = plan->shape[0], height = plan->shape[1];
  for (int i = 1; i <= input_count(j); i++)
    widest = ext_max(widest, dtype_table[plan->operands[i].dtype].size);
  int64_t share = ext_max(GRAIN, plan->size / TILES_PER_THREAD / ext_num_threads());
  int64_t area = ext_min(TILE_BYTES / widest, share), line = CACHE_LINE / widest;
  j->tile_columns =
      width <= WHOLE_ROW && width % UNIT != 0
          ? width
          : even_part(width, area / ext_min(height, TILE_COLUMN_BYTES / widest), UNIT);
  j->tile_rows = even_part(height, ext_max(line, area / j->tile_columns), line);
  j->buffer_bytes = j->tile_rows * (ext_ceil_div(j->tile_columns, line) + 1) * CACHE_LINE;
  j->tiles_across = ext_ceil_div(plan->shape[0], j->tile_columns);
  j->tiles_down = ext_ceil_div(plan->shape[1], j->tile_rows);
  int64_t tiles = plan->size / (plan->shape[0] * plan->shape[1]) * j->tiles_across * j->tiles_down;
  return loop_share(plan, tiles, run_tiles, j);
}

loop_work loop_work_for(const loop_plan *plan, const ext_pointwise_term *terms, int output_count) {
  loop_work work = {.terms = terms, .output_count = output_count};
  int last_input = plan->operand_count - output_count;
  int64_t written = 0;
  bool in_place = false; /* then the lines are in the cache already */
  for (int i = 0; i < plan->operand_count; i++) {
    int64_t bytes = loop_reach(plan, i) * dtype_table[plan->operands[i].dtype].size;
    if (bytes >= UNCACHED_BYTES) work.prefetched |= 1U << i;
    if (i == 0 || i > last_input) written += bytes;
    in_place |= i > 0 && plan->operands[i].data == plan->operands[0].data;
  }
  work.streams = written >= STREAM_BYTES && !in_place;
  return work;
}

ext_status loop_run_terms_cpu(loop_plan *plan, const ext_pointwise_term *terms, int output_count) {
  EXT_TRY(cpu_check_isa());
  if (plan->size == 0) return EXT_OK;
  loop_simplify(plan);
  job j = {.plan = plan, .work = loop_work_for(plan, terms, output_count)};
  if (EXT_ISA_PICK(loop_suits_rows)(plan, &j.work))
    return EXT_ISA_PICK(loop_run_rows)(plan, &j.work);
  int rows_dim = dim_of_rows(&j);
  if (rows_dim == 0 ||
      plan->shape[0] * dtype_table[plan->operands[0].dtype].size < MIN_TILE_ROW_BYTES ||
      plan->shape[0] * plan->shape[rows_dim] < MIN_TILE)
    return loop_share(plan, ext_ceil_div(plan->size, UNIT), run_units, &j);
  loop_swap_dims(plan, 1, rows_dim);
  return run_in_tiles(&j);
}

ext_status loop_run_cpu(loop_plan *plan, ext_pointwise_body *body, const void *context) {
  return loop_run_terms_cpu(plan, &(ext_pointwise_term){body, context}, 1);
}
