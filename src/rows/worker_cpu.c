/* One CPU thread's way through its items. For each tile's rows it loads the `[...]` inputs, runs
 * the row stages and the passes in turn, and stores the `[...]` outputs. */
#include "rows/worker.h"

#include <ext_tensor/random.h>
#include <stdlib.h>

#include "base/cpu.h"
#include "base/dtype.h"

/* These two are the callbacks of ext_row_tile, for EXT_ENTRY and EXT_CHECK_INDEX. */
static ext_row_number read_entry(const ext_row_tile *tile, int value, int row, int64_t column) {
  const cursor *c = &((const worker *)tile)->cursors[value];
  const ext_row_operand *operand = c->operand;
  ext_row_number number = {0};
  if (column < 0 || column >= tile->width) return number;
  if (c->value->role == EXT_ELEMENT_UNIFORM) {
    int64_t index = c->offset + row * operand->strides[0] + column * operand->step;
    number.floating = ext_uniform(seed_of(operand), (uint64_t)index, (uint64_t)c->value->entry);
  } else {
    ext_dtype dtype = c->value->is_integer ? EXT_INT64 : EXT_FLOAT64;
    row_convert(dtype, &number, operand->dtype, address_of(c, row, column), 1);
  }
  return number;
}

static void report_bad_index(const ext_row_tile *tile, int value, int64_t index) {
  worker *w = (worker *)tile;
  ext_fault fault = {{(int64_t)w->cursors[value].operand->bits, index, tile->width}};
  if (w->status == EXT_OK) w->status = row_describe_bad_index(fault);
}

/* ---- Values of which a row has one ---- */

/* Loads all the EXT_ROW_INPUTs, or stores all the EXT_ROW_OUTPUTs. */
static void move_row_values(const worker *w, ext_row_role role) {
  for (int k = 0; k < w->value_count; k++) {
    const cursor *c = &w->cursors[k];
    const ext_row_operand *operand = c->operand;
    if (c->value->role != role || (role == EXT_ROW_OUTPUT && !operand->data)) continue;
    const row_matrix array = {w->arrays[k].of_rows, c->stage_dtype, 1, false},
                     tensor = tensor_of(c, 0);
    row_convert_rows(role == EXT_ROW_INPUT ? array : tensor, role == EXT_ROW_INPUT ? tensor : array,
                     w->tile.rows, 1);
  }
}

static void set_row_value(const worker *w, int value, int row, ext_row_number number) {
  void *array = w->arrays[value].of_rows;
  switch (w->cursors[value].stage_dtype) {
    case EXT_FLOAT32: ((float *)array)[row] = (float)number.floating; break;
    case EXT_FLOAT64: ((double *)array)[row] = number.floating; break;
    default: ((int64_t *)array)[row] = number.integer;
  }
}

/* Gives the results of a pass's reductions to the later stages. Where a row has several parts, it
 * instead leaves this part's results for the next parallel loop, or merges those of an earlier
 * one. */
static void finish_reductions(const worker *w, int pass, int64_t first_row, int64_t part) {
  const row_schedule *schedule = w->schedule;
  for (int k = 0; k < w->value_count; k++) {
    const ext_row_value *value = w->cursors[k].value;
    row_partial *results = w->cursors[k].results;
    if (!role_is_reduction(value->role) || !(value->passes >> pass & 1)) continue;
    if (is_summed_by_stage(value) && w->has_whole_rows) continue; /* it is in place already */
    if (schedule->part_results) {
      row_partial *shared =
          schedule->part_results + (first_row * w->value_count + k) * schedule->parts;
      if (pass == schedule->only_pass) {
        shared[part] = *results;
        continue;
      }
      *results = shared[0];
      for (int64_t i = 1; i < schedule->parts; i++)
        row_merge(value->role, value->is_integer, results, shared[i]);
    }
    for (int r = 0; r < w->tile.rows; r++) {
      set_row_value(w, k, r, results[r].value);
      if (value->role >= EXT_ROW_ARGMAX) set_row_value(w, k + 1, r, results[r].extra);
    }
  }
}

/* ---- Items ---- */

static bool has_reductions(const worker *w, int pass) {
  for (const cursor *c = w->cursors; c < w->cursors + w->value_count; c++) {
    if (role_is_reduction(c->value->role) && c->value->passes >> pass & 1) return true;
  }
  return false;
}

/* For EXT_ROW_WANTS_PASS: false if none of the tile's rows needs the pass. */
static bool wants_pass(const worker *w, int pass) {
  for (int k = 0; k < w->value_count && !w->schedule->part_results; k++) {
    const cursor *c = &w->cursors[k];
    if (c->value->role != EXT_ROW_WANTS_PASS || c->value->entry != pass) continue;
    const uint8_t *bytes = w->arrays[k].of_rows;
    uint8_t any = 0;
    for (int64_t i = 0; i < w->tile.rows * c->stage_size; i++) any |= bytes[i];
    return any != 0;
  }
  return true;
}

/* Runs all the stages on one part of the tile's rows. `first_row` counts over all segments. */
static void run_rows(worker *w, int64_t first_row, int64_t part) {
  const row_schedule *schedule = w->schedule;
  const int64_t begin = part * schedule->part_width,
                end = ext_min(begin + schedule->part_width, w->tile.width);
  move_row_values(w, EXT_ROW_INPUT);
  for (int pass = 0;; pass++) {
    if (schedule->stages[2 * (int64_t)pass]) schedule->stages[2 * (int64_t)pass](&w->tile);
    if (pass == schedule->passes) break;
    if (!wants_pass(w, pass)) continue;
    if (!schedule->part_results || pass == schedule->only_pass) row_run_pass(w, pass, begin, end);
    finish_reductions(w, pass, first_row, part);
    if (schedule->part_results && pass == schedule->only_pass && has_reductions(w, pass)) return;
  }
  if (part == 0) move_row_values(w, EXT_ROW_OUTPUT);
}

/* Moves every cursor to a row. */
static void seek(const worker *w, int64_t segment, int64_t row) {
  const ext_row_plan *plan = &w->schedule->loop->plan;
  int64_t at[EXT_ROW_DIMS] = {row};
  for (int d = 1; d < plan->ndim; segment /= plan->shape[d++]) at[d] = segment % plan->shape[d];
  for (cursor *c = w->cursors; c < w->cursors + w->value_count; c++) {
    c->offset = 0;
    for (int d = 0; d < plan->ndim; d++) c->offset += at[d] * c->operand->strides[d];
  }
}

/* Points each summed output at the item's partial sums, and clears them. `chunk` counts over all
 * segments. */
static void clear_sums(const worker *w, int64_t chunk, int64_t part) {
  const row_schedule *schedule = w->schedule;
  const int64_t width = w->tile.width, begin = part * schedule->part_width;
  for (int k = 0; k < w->value_count; k++) {
    cursor *c = &w->cursors[k];
    if (!c->operand->sums) continue;
    const bool is_row = c->operand->step != 0; /* else the part has one sum */
    c->sums = schedule->partial_sums[k] +
              (is_row ? chunk * width : chunk * schedule->parts + part) * c->stage_size;
    if (schedule->part_results && schedule->only_pass != schedule->passes - 1) continue;
    const int64_t count = is_row ? ext_min(schedule->part_width, width - begin) : 1;
    memset(c->sums + (is_row ? begin : 0) * c->stage_size, 0, (size_t)(count * c->stage_size));
  }
}

static void run_item(worker *w, int64_t item) {
  const row_schedule *schedule = w->schedule;
  const int64_t part = item % schedule->parts, chunk = item / schedule->parts;
  const int64_t segment = chunk / schedule->chunks, segment_rows = schedule->loop->plan.shape[0];
  int64_t row = chunk % schedule->chunks * schedule->chunk_rows;
  const int64_t end = ext_min(row + schedule->chunk_rows, segment_rows);
  clear_sums(w, chunk, part);
  for (; row < end && w->status == EXT_OK; row += w->tile.rows) {
    w->tile.rows = (int)ext_min(end - row, schedule->tile_rows);
    w->elements_after = (segment_rows - row - w->tile.rows) * w->tile.width;
    seek(w, segment, row);
    run_rows(w, segment * segment_rows + row, part);
  }
}

/* Takes the next bytes of an allocation. */
static void *take(char **memory, size_t bytes) {
  void *taken = *memory;
  *memory += bytes;
  return taken;
}

static size_t round_to_cache_lines(size_t bytes) {
  return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* All of a thread's memory is one allocation: the cursors and arrays, and then for each value its
 * `of_rows`, its partial results and its buffer. */
ext_status row_run_items(int64_t begin, int64_t end, void *context) {
  const row_schedule *schedule = context;
  const row_loop *loop = schedule->loop;
  const size_t count = (size_t)loop->program.value_count, rows = (size_t)schedule->tile_rows;
  const size_t tables = round_to_cache_lines(count * (sizeof(cursor) + sizeof(ext_row_arrays)));
  const size_t of_rows = round_to_cache_lines(rows * 8),
               results = round_to_cache_lines(rows * sizeof(row_partial));
  const size_t tile = rows * (size_t)schedule->tile_width;
  size_t bytes = tables + count * (of_rows + results);
  for (int k = 0; k < (int)count; k++) bytes += tile * buffered_size(loop, k);
  char *memory = cpu_allocate(bytes), *rest = memory;
  if (!memory) return EXT_OUT_OF_MEMORY;
  if (loop->plan.width % ROW_LANES) memset(memory, 0, bytes); /* stages run on the padding too */

  worker w = {.schedule = schedule, .value_count = (int)count, .cursors = take(&rest, tables)};
  w.has_whole_rows =
      schedule->parts == 1 && tile_columns(schedule, loop->plan.width) == loop->plan.width;
  w.arrays = (ext_row_arrays *)(w.cursors + count);
  w.tile = (ext_row_tile){.width = loop->plan.width,
                          .arrays = w.arrays,
                          .entry = read_entry,
                          .report = report_bad_index};
  for (int k = 0; k < w.value_count; k++) {
    cursor *c = &w.cursors[k];
    *c = (cursor){.value = &loop->program.values[k],
                  .operand = &loop->operands[k],
                  .stage_dtype = row_stage_dtype(loop, k)};
    c->stage_size = dtype_table[c->stage_dtype].size;
    c->size = dtype_table[c->operand->dtype].size;
    row_choose_use(c);
    w.arrays[k].of_rows = take(&rest, of_rows);
    if (role_is_reduction(c->value->role)) memset(w.arrays[k].of_rows, 0, of_rows); /* if skipped */
    c->results = take(&rest, results);
    c->buffer = take(&rest, tile * buffered_size(loop, k));
    row_preload(&w, c);
    if (c->value->role == EXT_ROW_CONSTANT)
      row_broadcast(c->stage_dtype, w.arrays[k].of_rows, c->stage_dtype, &c->operand->bits,
                    schedule->tile_rows);
  }
  for (int64_t item = begin; item < end && w.status == EXT_OK; item++) run_item(&w, item);
  free(memory);
  return w.status;
}
