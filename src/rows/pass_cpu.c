/* Runs one pass on the CPU. For each tile, it points the stage at each value's elements: in the
 * tensor itself where it can, and else in a buffer. It then runs the stage, and reduces or stores
 * what that left in buffers. */
#include <stdlib.h>

#include "rows/worker.h"

static int padded(int columns) { return (columns + ROW_LANES - 1) & -ROW_LANES; }

void row_choose_use(cursor *c) {
  const ext_row_operand *operand = c->operand;
  const bool takes_16_bit_floats =
      c->stage_dtype == EXT_FLOAT32 && ext_cpu_isa() != EXT_ISA_BASELINE;
  c->use = operand->sums                                           ? EXT_ROW_AS_SUMS_
           : takes_16_bit_floats && operand->dtype == EXT_FLOAT16  ? EXT_ROW_AS_FLOAT16_
           : takes_16_bit_floats && operand->dtype == EXT_BFLOAT16 ? EXT_ROW_AS_BFLOAT16_
                                                                   : EXT_ROW_AS_IS_;
  const ext_row_role role = c->value->role;
  const bool fits = operand->data && llabs(operand->strides[0]) <= INT32_MAX &&
                    role != EXT_COLUMN_OUTPUT &&
                    (c->use != EXT_ROW_AS_IS_ || operand->dtype == c->stage_dtype);
  c->can_be_in_place = operand->step == 1 && role != EXT_ELEMENT_UNIFORM && (operand->sums || fits);
}

/* A stage takes whole steps of ROW_LANES columns, so a tile that ends within one goes through
 * buffers. But an input whose next rows follow at once needs none: the stage may read on into
 * those, as it drops the results for them. */
static bool is_used_in_place(const worker *w, const cursor *c) {
  const int padding = w->pitch - w->tile.columns;
  if (!c->can_be_in_place || padding == 0) return c->can_be_in_place;
  const bool is_dense = c->operand->strides[0] == w->tile.width;
  return role_is_input(c->value->role) && is_dense && w->elements_after >= padding;
}

static row_matrix buffer_of(const worker *w, const cursor *c) {
  return (row_matrix){c->buffer, c->stage_dtype, w->pitch, true};
}

/* 16-bit floats are then widened only once, and a row's last few columns need no copies. */
void row_preload(const worker *w, cursor *c) {
  const int64_t width = w->tile.width;
  c->is_preloaded = c->value->role == EXT_COLUMN_INPUT && c->value->passes && c->can_be_in_place &&
                    width <= w->schedule->tile_width &&
                    (c->use != EXT_ROW_AS_IS_ || width % ROW_LANES);
  if (c->is_preloaded)
    row_convert(c->stage_dtype, c->buffer, c->operand->dtype, c->operand->data, width);
}

/* Fills an input's buffer with `rows` rows of the tile, unless an earlier pass has. */
static void fill_buffer(const worker *w, cursor *c, int rows) {
  const ext_row_operand *operand = c->operand;
  const int64_t first = w->tile.first_column, offset = c->offset + first * operand->step;
  if (c->held_offset == offset && c->held_count == rows * w->tile.columns) return;
  c->held_offset = offset;
  c->held_count = rows * w->tile.columns;

  const bool is_drawn = c->value->role == EXT_ELEMENT_UNIFORM;
  if (!is_drawn && operand->step != 0) {
    row_convert_rows(buffer_of(w, c), tensor_of(c, first), rows, w->tile.columns);
    return;
  }
  for (int64_t r = 0; r < rows; r++) {
    char *to = c->buffer + r * w->pitch * c->stage_size;
    if (is_drawn) {
      row_fill_uniform(c->stage_dtype, to, seed_of(operand), c->value->entry,
                       offset + r * operand->strides[0], operand->step, w->tile.columns);
    } else {
      row_broadcast(c->stage_dtype, to, operand->dtype, address_of(c, r, 0), w->tile.columns);
    }
  }
}

/* Gathers the tile, unless the buffer has it already. The cursor's offset is the row's number.
 *
 * It gathers as many columns as the buffer holds. Otherwise a row's last few, which are a tile of
 * their own, would replace the others, and each pass would gather anew. */
static void open_gathered(worker *w, cursor *c, ext_row_arrays *arrays) {
  const ext_row_tile *t = &w->tile;
  int64_t skipped = c->offset * t->width + t->first_column - c->held_offset;
  if (c->held_count == 0 || skipped < 0 || skipped + t->columns > c->held_count) {
    c->held_offset += skipped;
    c->held_count = (int)ext_min(t->width - t->first_column, w->schedule->tile_width);
    skipped = 0;
    arrays->pitch = padded(c->held_count);
    const row_matrix buffer = {c->buffer, c->stage_dtype, arrays->pitch, true};
    if (w->status == EXT_OK)
      w->status = row_gather(w->schedule->loop->plan.gather, buffer, c->offset, t->rows,
                             t->first_column, c->held_count);
  }
  arrays->of_elements = c->buffer + skipped * c->stage_size;
  arrays->use = EXT_ROW_AS_IS_;
}

/* Before the stage: sets where it finds a value's elements. */
static void open_elements(worker *w, cursor *c, ext_row_arrays *arrays) {
  const ext_row_role role = c->value->role;
  if (is_summed_by_stage(c->value)) return;
  if (role == EXT_GATHERED_INPUT) {
    open_gathered(w, c, arrays);
    return;
  }
  if (c->is_preloaded) {
    arrays->of_elements = c->buffer + w->tile.first_column * c->stage_size;
    arrays->pitch = 0;
    arrays->use = EXT_ROW_AS_IS_;
    return;
  }
  if (is_used_in_place(w, c)) {
    const int64_t first = w->tile.first_column;
    const bool sums = c->operand->sums;
    arrays->of_elements = sums ? c->sums + first * c->stage_size : address_of(c, 0, first);
    arrays->pitch = sums ? 0 : (int)c->operand->strides[0];
    arrays->use = c->use;
    return;
  }
  arrays->use = EXT_ROW_AS_IS_;
  const bool is_read = role_is_input(role) || role == EXT_ELEMENT_UNIFORM;
  arrays->of_elements = c->buffer;
  arrays->pitch = is_read && c->operand->strides[0] == 0 ? 0 : w->pitch;
  if (is_read) fill_buffer(w, c, arrays->pitch ? w->tile.rows : 1);
}

/* Adds the buffer to a summed output's partial sums: one for each column, or one for them all. */
static void add_to_sums(const worker *w, const cursor *c) {
  const ext_row_tile *t = &w->tile;
  if (c->operand->step) {
    row_add(c->stage_dtype, c->sums + t->first_column * c->stage_size, c->buffer, t->rows, w->pitch,
            w->tile.columns);
    return;
  }
  double sum = 0;
  row_reduce(EXT_ROW_SUM, c->stage_dtype, c->buffer, t->rows, w->pitch, w->tile.columns, 0,
             c->results);
  for (int r = 0; r < t->rows; r++) sum += c->results[r].value.floating;
  if (c->stage_dtype == EXT_FLOAT32) {
    *(float *)c->sums += (float)sum;
  } else {
    *(double *)c->sums += sum;
  }
}

/* Merges a tile's partial results into those of the tiles before it. `sums` has the stage's own. */
static void reduce_tile(const worker *w, const cursor *c, const void *sums, bool is_first_tile) {
  const ext_row_tile *t = &w->tile;
  const ext_row_role role = c->value->role;
  if (is_summed_by_stage(c->value)) {
    for (int r = 0; !w->has_whole_rows && r < t->rows; r++) {
      double sum =
          c->stage_dtype == EXT_FLOAT32 ? ((const float *)sums)[r] : ((const double *)sums)[r];
      c->results[r].value.floating = is_first_tile ? sum : c->results[r].value.floating + sum;
    }
    return;
  }
  row_partial later[MAX_TILE_ROWS];
  row_reduce(role, c->stage_dtype, c->buffer, t->rows, w->pitch, t->columns, t->first_column,
             is_first_tile ? c->results : later);
  for (int r = 0; !is_first_tile && r < t->rows; r++)
    row_merge(role, c->value->is_integer, &c->results[r], later[r]);
}

/* After the stage: reduces, sums or stores what it left in a value's buffer. */
static void close_elements(const worker *w, int value, bool is_first_tile) {
  const ext_row_tile *t = &w->tile;
  const cursor *c = &w->cursors[value];
  if (role_is_reduction(c->value->role)) {
    reduce_tile(w, c, w->arrays[value].of_rows, is_first_tile);
  } else if (is_used_in_place(w, c)) {
    return;
  } else if (c->operand->sums) {
    add_to_sums(w, c);
  } else if (role_is_output(c->value->role) && c->operand->data) {
    row_convert_rows(tensor_of(c, t->first_column), buffer_of(w, c), t->rows, t->columns);
  }
}

void row_run_pass(worker *w, int pass, int64_t begin, int64_t end) {
  ext_row_stage *stage = w->schedule->stages[2 * pass + 1];
  int64_t column = begin;
  do { /* at least once, so that an empty row's reductions get their starting values */
    w->tile.first_column = column;
    w->tile.columns = tile_columns(w->schedule, end - column);
    w->pitch = padded(w->tile.columns);
    for (int k = 0; k < w->value_count; k++) {
      if (w->cursors[k].value->passes >> pass & 1) open_elements(w, &w->cursors[k], &w->arrays[k]);
    }
    if (stage) stage(&w->tile);
    for (int k = 0; k < w->value_count; k++) {
      if (w->cursors[k].value->passes >> pass & 1) close_elements(w, k, column == begin);
    }
    column += w->tile.columns;
  } while (column < end);
}
