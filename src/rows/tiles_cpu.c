/* One thread's way through its items. For each pass over a tile it points the stage at the tensors,
 * or at buffers where the stage can't take a tensor as it is. It then runs the stage, and reduces
 * or stores what that left in buffers. */
#include "rows/tiles.h"

#include <ext_tensor/detail/convert.h>
#include <ext_tensor/random.h>
#include <stdlib.h>

#include "base/cpu.h"
#include "base/dtype.h"

/* What a thread keeps for each value. */
typedef struct cursor {
  const ext_row_value *value;
  const ext_row_operand *operand;
  ext_dtype carrier;
  int64_t carrier_size, size; /* of an element in an array, and in the tensor */
  int64_t offset;             /* of the tile's first row in the tensor */
  bool is_reachable;          /* a stage can work on the tensor's own memory, by `use` */
  bool is_preloaded;          /* a weight that its buffer holds whole, for all the rows */
  ext_row_use use;
  char *buffer;
  int64_t held_offset; /* where the buffer was filled from, if `held_count` is not 0 */
  int held_count;
  row_total *totals;
  char *sums; /* the item's partial sums */
} cursor;

typedef struct worker {
  ext_row_tile tile; /* first, so that its callbacks can find the rest */
  const row_job *job;
  int value_count;
  bool has_whole_rows;    /* in each tile */
  int64_t elements_after; /* in the segment's rows that follow the tile */
  int pitch;              /* of the buffers: the tile's columns, with their padding */
  ext_row_arrays *arrays;
  cursor *cursors;
  ext_status status;
} worker;

static int padded(int columns) { return (columns + ROW_LANES - 1) & -ROW_LANES; }

static char *address_of(const cursor *c, int64_t row, int64_t column) {
  const ext_row_operand *o = c->operand;
  if (!o->data) return (char *)&o->bits;
  return (char *)o->data + (c->offset + row * o->strides[0] + column * o->step) * c->size;
}

static uint64_t seed_of(const ext_row_operand *o) {
  return (uint64_t)ext_load_integer_(o->dtype, o->data ? o->data : &o->bits);
}

static ext_row_number entry(const ext_row_tile *tile, int value, int row, int64_t column) {
  const cursor *c = &((const worker *)tile)->cursors[value];
  const ext_row_operand *o = c->operand;
  ext_row_number number = {0};
  if (column < 0 || column >= tile->width) return number;
  if (c->value->role == EXT_ELEMENT_UNIFORM) {
    int64_t index = c->offset + row * o->strides[0] + column * o->step;
    number.floating = ext_uniform(seed_of(o), (uint64_t)index, (uint64_t)c->value->entry);
  } else {
    ext_dtype dtype = c->value->is_integer ? EXT_INT64 : EXT_FLOAT64;
    row_convert(dtype, &number, o->dtype, address_of(c, row, column), 1);
  }
  return number;
}

static void report(const ext_row_tile *tile, int value, int64_t index) {
  worker *w = (worker *)tile;
  ext_fault fault = {{(int64_t)w->cursors[value].operand->bits, index, tile->width}};
  if (w->status == EXT_OK) w->status = row_describe_bad_index(fault);
}

/* ---- The arrays of elements ---- */

static void choose_use(cursor *c) {
  const ext_row_operand *o = c->operand;
  const bool takes_halves = c->carrier == EXT_FLOAT32 && ext_cpu_isa() != EXT_ISA_BASELINE;
  c->use = o->sums                                    ? EXT_ROW_AS_SUMS_
           : takes_halves && o->dtype == EXT_FLOAT16  ? EXT_ROW_AS_FLOAT16_
           : takes_halves && o->dtype == EXT_BFLOAT16 ? EXT_ROW_AS_BFLOAT16_
                                                      : EXT_ROW_AS_IS_;
  const ext_row_role role = c->value->role;
  const bool fits = o->data && llabs(o->strides[0]) <= INT32_MAX && role != EXT_COLUMN_OUTPUT &&
                    (c->use != EXT_ROW_AS_IS_ || o->dtype == c->carrier);
  c->is_reachable = o->step == 1 && role != EXT_ELEMENT_UNIFORM && (o->sums || fits);
}

/* A stage takes whole groups of lanes, so a tile that ends within one goes through buffers. But it
 * may read on into the next rows of an input, as it drops what it makes of them. */
static bool is_used_in_place(const worker *w, const cursor *c) {
  const int padding = w->pitch - w->tile.columns;
  if (!c->is_reachable || padding == 0) return c->is_reachable;
  const bool is_dense = c->operand->strides[0] == w->tile.width;
  return role_is_input(c->value->role) && is_dense && w->elements_after >= padding;
}

static row_block buffer_of(const worker *w, const cursor *c) {
  return (row_block){c->buffer, c->carrier, w->pitch, true};
}

static row_block tensor_of(const cursor *c, int64_t column) {
  return (row_block){address_of(c, 0, column), c->operand->dtype, c->operand->strides[0], false};
}

/* Halves are then widened once, and a row's last few columns need no copies. */
static void preload(const worker *w, cursor *c) {
  const int64_t width = w->tile.width;
  c->is_preloaded = c->value->role == EXT_COLUMN_INPUT && c->value->passes && c->is_reachable &&
                    width <= w->job->tile_width && (c->use != EXT_ROW_AS_IS_ || width % ROW_LANES);
  if (c->is_preloaded)
    row_convert(c->carrier, c->buffer, c->operand->dtype, c->operand->data, width);
}

static void fill_buffer(const worker *w, cursor *c, int rows) {
  const ext_row_operand *o = c->operand;
  const int64_t first = w->tile.first_column, offset = c->offset + first * o->step;
  if (c->held_offset == offset && c->held_count == rows * w->tile.columns) return;
  c->held_offset = offset;
  c->held_count = rows * w->tile.columns;

  const bool is_drawn = c->value->role == EXT_ELEMENT_UNIFORM;
  if (!is_drawn && o->step != 0) {
    row_convert_rows(buffer_of(w, c), tensor_of(c, first), rows, w->tile.columns);
    return;
  }
  for (int64_t r = 0; r < rows; r++) {
    char *to = c->buffer + r * w->pitch * c->carrier_size;
    if (is_drawn) {
      row_draw(c->carrier, to, seed_of(o), c->value->entry, offset + r * o->strides[0], o->step,
               w->tile.columns);
    } else {
      row_spread(c->carrier, to, o->dtype, address_of(c, r, 0), w->tile.columns);
    }
  }
}

/* A gathered value's offset is the number of its row. It takes as many columns as its buffer holds,
 * so that a row's last few, which are a tile of their own, don't make each pass gather anew. */
static void open_gathered(worker *w, cursor *c, ext_row_arrays *arrays) {
  const ext_row_tile *t = &w->tile;
  int64_t skipped = c->offset * t->width + t->first_column - c->held_offset;
  if (c->held_count == 0 || skipped < 0 || skipped + t->columns > c->held_count) {
    c->held_offset += skipped;
    c->held_count = (int)ext_min(t->width - t->first_column, w->job->tile_width);
    skipped = 0;
    arrays->pitch = padded(c->held_count);
    const row_block buffer = {c->buffer, c->carrier, arrays->pitch, true};
    if (w->status == EXT_OK)
      w->status = row_gather(w->job->loop->plan.gather, buffer, c->offset, t->rows, t->first_column,
                             c->held_count);
  }
  arrays->of_elements = c->buffer + skipped * c->carrier_size;
  arrays->use = EXT_ROW_AS_IS_;
}

static void open_elements(worker *w, cursor *c, ext_row_arrays *arrays) {
  const ext_row_role role = c->value->role;
  if (is_summed_by_stage(c->value)) return;
  if (role == EXT_GATHERED_INPUT) {
    open_gathered(w, c, arrays);
    return;
  }
  if (c->is_preloaded) {
    arrays->of_elements = c->buffer + w->tile.first_column * c->carrier_size;
    arrays->pitch = 0;
    arrays->use = EXT_ROW_AS_IS_;
    return;
  }
  if (is_used_in_place(w, c)) {
    const int64_t first = w->tile.first_column;
    const bool sums = c->operand->sums;
    arrays->of_elements = sums ? c->sums + first * c->carrier_size : address_of(c, 0, first);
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

static void add_to_sums(const worker *w, const cursor *c) {
  const ext_row_tile *t = &w->tile;
  if (c->operand->step) {
    row_add(c->carrier, c->sums + t->first_column * c->carrier_size, c->buffer, t->rows, w->pitch,
            w->tile.columns);
    return;
  }
  double sum = 0;
  row_reduce(EXT_ROW_SUM, c->carrier, c->buffer, t->rows, w->pitch, w->tile.columns, 0, c->totals);
  for (int r = 0; r < t->rows; r++) sum += c->totals[r].value.floating;
  if (c->carrier == EXT_FLOAT32) {
    *(float *)c->sums += (float)sum;
  } else {
    *(double *)c->sums += sum;
  }
}

/* Adds a tile's totals to those of the tiles before it. */
static void reduce_tile(const worker *w, const cursor *c, const void *sums, bool is_first_tile) {
  const ext_row_tile *t = &w->tile;
  const ext_row_role role = c->value->role;
  if (is_summed_by_stage(c->value)) {
    for (int r = 0; !w->has_whole_rows && r < t->rows; r++) {
      double sum = c->carrier == EXT_FLOAT32 ? ((const float *)sums)[r] : ((const double *)sums)[r];
      c->totals[r].value.floating = is_first_tile ? sum : c->totals[r].value.floating + sum;
    }
    return;
  }
  row_total later[MAX_TILE_ROWS];
  row_reduce(role, c->carrier, c->buffer, t->rows, w->pitch, t->columns, t->first_column,
             is_first_tile ? c->totals : later);
  for (int r = 0; !is_first_tile && r < t->rows; r++)
    row_merge(role, c->value->is_integer, &c->totals[r], later[r]);
}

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

/* The few columns past the last whole group of lanes get a tile of their own, so that the others
 * need no buffers. In a narrow row, that tile would cost more than it saves. */
static int tile_columns(const row_job *job, int64_t columns_left) {
  enum { NARROW_ROW = 96 };
  const int columns = (int)ext_min(columns_left, job->tile_width);
  return columns < NARROW_ROW ? columns : columns & -ROW_LANES;
}

static void run_pass(worker *w, int pass, int64_t begin, int64_t end) {
  ext_row_stage *stage = w->job->stages[2 * pass + 1];
  int64_t column = begin;
  do { /* at least once, so that an empty row's reductions get their starting values */
    w->tile.first_column = column;
    w->tile.columns = tile_columns(w->job, end - column);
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

/* ---- The arrays of rows ---- */

static void move_row_values(const worker *w, ext_row_role role) {
  for (int k = 0; k < w->value_count; k++) {
    const cursor *c = &w->cursors[k];
    const ext_row_operand *o = c->operand;
    if (c->value->role != role || (role == EXT_ROW_OUTPUT && !o->data)) continue;
    const row_block ours = {w->arrays[k].of_rows, c->carrier, 1, false}, theirs = tensor_of(c, 0);
    row_convert_rows(role == EXT_ROW_INPUT ? ours : theirs, role == EXT_ROW_INPUT ? theirs : ours,
                     w->tile.rows, 1);
  }
}

static void set_row_value(const worker *w, int value, int row, ext_row_number number) {
  void *array = w->arrays[value].of_rows;
  switch (w->cursors[value].carrier) {
    case EXT_FLOAT32: ((float *)array)[row] = (float)number.floating; break;
    case EXT_FLOAT64: ((double *)array)[row] = number.floating; break;
    default: ((int64_t *)array)[row] = number.integer;
  }
}

/* Hands a pass's totals to the later stages. Where threads share rows, it leaves this part's totals
 * for the next loop, or merges those that an earlier loop left. */
static void finish_reductions(const worker *w, int pass, int64_t first_row, int64_t part) {
  const row_job *job = w->job;
  for (int k = 0; k < w->value_count; k++) {
    const ext_row_value *value = w->cursors[k].value;
    row_total *totals = w->cursors[k].totals;
    if (!role_is_reduction(value->role) || !(value->passes >> pass & 1)) continue;
    if (is_summed_by_stage(value) && w->has_whole_rows) continue; /* it is in place already */
    if (job->shared_totals) {
      row_total *shared = job->shared_totals + (first_row * w->value_count + k) * job->parts;
      if (pass == job->only_pass) {
        shared[part] = *totals;
        continue;
      }
      *totals = shared[0];
      for (int64_t i = 1; i < job->parts; i++)
        row_merge(value->role, value->is_integer, totals, shared[i]);
    }
    for (int r = 0; r < w->tile.rows; r++) {
      set_row_value(w, k, r, totals[r].value);
      if (value->role >= EXT_ROW_ARGMAX) set_row_value(w, k + 1, r, totals[r].extra);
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

/* False if all the tile's rows can do without the pass. */
static bool wants_pass(const worker *w, int pass) {
  for (int k = 0; k < w->value_count && !w->job->shared_totals; k++) {
    const cursor *c = &w->cursors[k];
    if (c->value->role != EXT_ROW_WANTS_PASS || c->value->entry != pass) continue;
    const uint8_t *bytes = w->arrays[k].of_rows;
    uint8_t any = 0;
    for (int64_t i = 0; i < w->tile.rows * c->carrier_size; i++) any |= bytes[i];
    return any != 0;
  }
  return true;
}

static void run_rows(worker *w, int64_t first_row, int64_t part) {
  const row_job *job = w->job;
  const int64_t begin = part * job->part_width,
                end = ext_min(begin + job->part_width, w->tile.width);
  move_row_values(w, EXT_ROW_INPUT);
  for (int pass = 0;; pass++) {
    if (job->stages[2 * (int64_t)pass]) job->stages[2 * (int64_t)pass](&w->tile);
    if (pass == job->passes) break;
    if (!wants_pass(w, pass)) continue;
    if (!job->shared_totals || pass == job->only_pass) run_pass(w, pass, begin, end);
    finish_reductions(w, pass, first_row, part);
    if (job->shared_totals && pass == job->only_pass && has_reductions(w, pass)) return;
  }
  if (part == 0) move_row_values(w, EXT_ROW_OUTPUT);
}

static void seek(const worker *w, int64_t segment, int64_t row) {
  const ext_row_plan *plan = &w->job->loop->plan;
  int64_t at[EXT_ROW_DIMS] = {row};
  for (int d = 1; d < plan->ndim; segment /= plan->shape[d++]) at[d] = segment % plan->shape[d];
  for (cursor *c = w->cursors; c < w->cursors + w->value_count; c++) {
    c->offset = 0;
    for (int d = 0; d < plan->ndim; d++) c->offset += at[d] * c->operand->strides[d];
  }
}

static void clear_sums(const worker *w, int64_t chunk, int64_t part) {
  const row_job *job = w->job;
  const int64_t width = w->tile.width, begin = part * job->part_width;
  for (int k = 0; k < w->value_count; k++) {
    cursor *c = &w->cursors[k];
    if (!c->operand->sums) continue;
    const bool is_row = c->operand->step != 0; /* else the part has one sum */
    c->sums = job->partial_sums[k] +
              (is_row ? chunk * width : chunk * job->parts + part) * c->carrier_size;
    if (job->shared_totals && job->only_pass != job->passes - 1) continue;
    const int64_t count = is_row ? ext_min(job->part_width, width - begin) : 1;
    memset(c->sums + (is_row ? begin : 0) * c->carrier_size, 0, (size_t)(count * c->carrier_size));
  }
}

static void run_item(worker *w, int64_t item) {
  const row_job *job = w->job;
  const int64_t part = item % job->parts, chunk = item / job->parts;
  const int64_t segment = chunk / job->chunks, segment_rows = job->loop->plan.shape[0];
  int64_t row = chunk % job->chunks * job->chunk_rows;
  const int64_t end = ext_min(row + job->chunk_rows, segment_rows);
  clear_sums(w, chunk, part);
  for (; row < end && w->status == EXT_OK; row += w->tile.rows) {
    w->tile.rows = (int)ext_min(end - row, job->tile_rows);
    w->elements_after = (segment_rows - row - w->tile.rows) * w->tile.width;
    seek(w, segment, row);
    run_rows(w, segment * segment_rows + row, part);
  }
}

static void *take(char **memory, size_t bytes) {
  void *taken = *memory;
  *memory += bytes;
  return taken;
}

static size_t whole_lines(size_t bytes) {
  return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

ext_status row_run_items(int64_t begin, int64_t end, void *context) {
  const row_job *job = context;
  const row_loop *loop = job->loop;
  const size_t count = (size_t)loop->program.value_count, rows = (size_t)job->tile_rows;
  const size_t tables = whole_lines(count * (sizeof(cursor) + sizeof(ext_row_arrays)));
  const size_t of_rows = whole_lines(rows * 8), totals = whole_lines(rows * sizeof(row_total));
  const size_t tile = rows * (size_t)job->tile_width;
  size_t bytes = tables + count * (of_rows + totals);
  for (int k = 0; k < (int)count; k++) bytes += tile * buffered_size(loop, k);
  char *memory = cpu_allocate(bytes), *rest = memory;
  if (!memory) return EXT_OUT_OF_MEMORY;
  if (loop->plan.width % ROW_LANES) memset(memory, 0, bytes); /* stages run on the padding too */

  worker w = {.job = job, .value_count = (int)count, .cursors = take(&rest, tables)};
  w.has_whole_rows = job->parts == 1 && tile_columns(job, loop->plan.width) == loop->plan.width;
  w.arrays = (ext_row_arrays *)(w.cursors + count);
  w.tile = (ext_row_tile){
      .width = loop->plan.width, .arrays = w.arrays, .entry = entry, .report = report};
  for (int k = 0; k < w.value_count; k++) {
    cursor *c = &w.cursors[k];
    *c = (cursor){.value = &loop->program.values[k],
                  .operand = &loop->operands[k],
                  .carrier = row_carrier(loop, k)};
    c->carrier_size = dtype_table[c->carrier].size;
    c->size = dtype_table[c->operand->dtype].size;
    choose_use(c);
    w.arrays[k].of_rows = take(&rest, of_rows);
    if (role_is_reduction(c->value->role)) memset(w.arrays[k].of_rows, 0, of_rows); /* if skipped */
    c->totals = take(&rest, totals);
    c->buffer = take(&rest, tile * buffered_size(loop, k));
    preload(&w, c);
    if (c->value->role == EXT_ROW_CONSTANT)
      row_spread(c->carrier, w.arrays[k].of_rows, c->carrier, &c->operand->bits, job->tile_rows);
  }
  for (int64_t item = begin; item < end && w.status == EXT_OK; item++) run_item(&w, item);
  free(memory);
  return w.status;
}
