/* Loop tiling (cache blocking), for a plan with a transposed input.
 *
 * The loop follows the output's memory, along rows. A transposed input lies along columns, so
 * reading it in that order would use one element of each cache line. Instead a thread takes a tile
 * at a time:
 *
 *   input's tile     buffer        output's tile
 *     | | | |        -------         -------
 *     | | | |   ->   -------   ->    -------     lines show the order of memory
 *     v v v v        ------>         ------>
 *
 * It transposes the input's part into a buffer, and then runs the buffered loop on the tile. */
#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "base/cpu.h"
#include "base/dtype.h"
#include "loop/cpu_loop.h"

enum {
  TILE_BYTES = 256 << 10,  /* of a transposed input, so that its copy stays in the L2 cache */
  TILE_COLUMN_BYTES = 256, /* a tile's height, and so the length of each read of that input */

  /* Rows up to this many elements are left whole if they are no multiple of a group, since
   * splitting them would leave many cache lines partly used. */
  MAX_WHOLE_ROW = 2048,

  TILES_PER_THREAD = 8,    /* at least, so that one more tile for some threads costs little */
  MIN_TILE = 1024,         /* elements; less does not pay for starting the buffered loop */
  MIN_TILE_ROW_BYTES = 16, /* less has no room for the squares of transpose_cpu.c */

  /* Buffer rows that are a multiple of this apart would compete for the same sets of the cache. */
  CONFLICT_BYTES = 512,
};

typedef struct tile_grid {
  const loop_plan *plan;
  cpu_work work;
  int64_t tile_columns, tile_rows, tiles_across, tiles_down;
  int64_t buffer_bytes; /* for one input's part of a tile */
} tile_grid;

static int input_count(const tile_grid *grid) {
  return grid->plan->operand_count - grid->work.output_count;
}

/* Whether an input's elements lie closer together along `dim` than along the loop's innermost
 * dim. */
static bool is_transposed(const loop_operand *in, int dim) {
  return in->strides[dim] != 0 && llabs(in->strides[dim]) < llabs(in->strides[0]);
}

/* For the first input that is transposed, the dim with its smallest stride. 0 if none is. */
static int transposed_dim(const loop_plan *plan, const cpu_work *work) {
  for (int i = 1; i <= plan->operand_count - work->output_count; i++) {
    const loop_operand *in = &plan->operands[i];
    int best = 0;
    for (int d = 1; d < plan->ndim; d++) {
      if (is_transposed(in, d) && llabs(in->strides[d]) < llabs(in->strides[best])) best = d;
    }
    if (best) return best;
  }
  return 0;
}

int loop_dim_for_tiles(const loop_plan *plan, const cpu_work *work) {
  int dim = transposed_dim(plan, work);
  if (dim == 0 || plan->shape[0] * dtype_table[plan->operands[0].dtype].size < MIN_TILE_ROW_BYTES ||
      plan->shape[0] * plan->shape[dim] < MIN_TILE)
    return 0;
  return dim;
}

/* Makes `tile` the two-dim plan of one tile. Tiles are numbered across, then down, and then through
 * the outer dims. */
static void plan_tile(const tile_grid *grid, int64_t number, loop_plan *tile) {
  const loop_plan *plan = grid->plan;
  int64_t start[LOOP_MAX_NDIM] = {number % grid->tiles_across * grid->tile_columns,
                                  number / grid->tiles_across % grid->tiles_down * grid->tile_rows};
  number /= grid->tiles_across * grid->tiles_down;
  for (int d = 2; d < plan->ndim; d++) {
    start[d] = number % plan->shape[d];
    number /= plan->shape[d];
  }
  loop_start(tile, 2,
             (int64_t[]){ext_min(grid->tile_rows, plan->shape[1] - start[1]),
                         ext_min(grid->tile_columns, plan->shape[0] - start[0])});
  for (int i = 0; i < plan->operand_count; i++) {
    loop_operand *operand = &tile->operands[tile->operand_count++];
    *operand = plan->operands[i];
    for (int d = 0; d < plan->ndim; d++) {
      operand->data += start[d] * operand->strides[d] * dtype_table[operand->dtype].size;
    }
  }
}

/* Transposes an input's part of a tile into `buffer`, and points the operand there. */
static void transpose_into_buffer(char *buffer, loop_operand *in, int64_t columns, int64_t rows) {
  int64_t size = dtype_table[in->dtype].size, pitch = columns;
  if (columns * size % CONFLICT_BYTES == 0) pitch += CACHE_LINE / size;
  EXT_ISA_PICK(loop_transpose)(buffer, pitch, in, columns, rows);
  in->data = buffer;
  in->strides[0] = 1;
  in->strides[1] = pitch;
}

static ext_status run_tile_range(int64_t begin, int64_t end, void *context) {
  const tile_grid *grid = context;
  char *buffers = cpu_allocate((size_t)(input_count(grid) * grid->buffer_bytes));
  ext_status status = buffers ? EXT_OK : EXT_OUT_OF_MEMORY;
  for (int64_t number = begin; number < end && status == EXT_OK; number++) {
    loop_plan tile;
    plan_tile(grid, number, &tile);
    cpu_work work = grid->work;
    for (int i = 1; i <= input_count(grid); i++) {
      if (!is_transposed(&tile.operands[i], 1)) continue;
      transpose_into_buffer(buffers + (i - 1) * grid->buffer_bytes, &tile.operands[i],
                            tile.shape[0], tile.shape[1]);
      work.large_operands &= ~(1U << i);
    }
    status = EXT_ISA_PICK(loop_run_buffered)(&tile, &work, 0, tile.size);
  }
  free(buffers);
  return status;
}

/* The length of each part, when `size` is split evenly into parts of about `most`. It is a multiple
 * of `unit`, or else the whole size. */
static int64_t even_part_length(int64_t size, int64_t most, int64_t unit) {
  int64_t part = ext_ceil_div(size, ext_ceil_div(size, most));
  return ext_min(size, ext_ceil_div(part, unit) * unit);
}

ext_status loop_run_tiles(const loop_plan *plan, const cpu_work *work) {
  tile_grid *grid = &(tile_grid){.plan = plan, .work = *work};
  int64_t widest = 1, width = plan->shape[0], height = plan->shape[1];
  for (int i = 1; i <= input_count(grid); i++)
    widest = ext_max(widest, dtype_table[plan->operands[i].dtype].size);
  int64_t balanced_area = ext_max(THREAD_GRAIN, plan->size / TILES_PER_THREAD / ext_num_threads());
  int64_t area = ext_min(TILE_BYTES / widest, balanced_area), line = CACHE_LINE / widest;
  grid->tile_columns =
      width <= MAX_WHOLE_ROW && width % EXT_POINTWISE_LANES != 0
          ? width
          : even_part_length(width, area / ext_min(height, TILE_COLUMN_BYTES / widest),
                             EXT_POINTWISE_LANES);
  grid->tile_rows = even_part_length(height, ext_max(line, area / grid->tile_columns), line);
  grid->buffer_bytes = grid->tile_rows * (ext_ceil_div(grid->tile_columns, line) + 1) * CACHE_LINE;
  grid->tiles_across = ext_ceil_div(plan->shape[0], grid->tile_columns);
  grid->tiles_down = ext_ceil_div(plan->shape[1], grid->tile_rows);
  int64_t tile_count =
      plan->size / (plan->shape[0] * plan->shape[1]) * grid->tiles_across * grid->tiles_down;
  return loop_parallel_for(plan, tile_count, run_tile_range, grid);
}
