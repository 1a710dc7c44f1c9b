/* Turns a call's tensors into rows: one shape, and each tensor's strides along it.
 *
 * Dims are sorted by their strides, and merged where every tensor allows it. So a contiguous tensor
 * of shape [B, S, H] becomes B * S rows in one segment. But suppose that the op also has a gate,
 * of shape [B, 1, H], whose gradient is wanted. Then it stays B segments of S rows, as each segment
 * sums into its own row of that gradient. */
#include <ext_tensor/numeric.h>
#include <stdlib.h>

#include "dispatch/call.h"
#include "rows/rows.h"

static bool has_tensor(ext_row_role role) {
  return role_is_input(role) || role_is_output(role) || role == EXT_ELEMENT_UNIFORM;
}

static bool has_strides(const row_loop *loop, int value) {
  return has_tensor(loop->program.values[value].role) && loop->tensors[value].given.data;
}

/* Sets the loop's shape, innermost first: the width, if the program has one, and then `...`. */
static void find_shape(row_loop *loop) {
  ext_call *call = loop->plan.call;
  bool is_pointwise = op_is_pointwise(call->op);
  int ndim = is_pointwise ? call->broadcast->ndim : call->shared_dims.ndim;
  const int64_t *shape = is_pointwise ? call->broadcast->shape : call->shared_dims.shape;
  const ext_gather *gather = loop->program.extras.gather;
  const int64_t of_gather[] = {gather ? gather->outer_size : 0, gather ? gather->inner_size : 0};
  if (gather) ndim = gather->ndim, shape = of_gather + 2 - ndim;
  loop->ndim = 0;
  if (loop->program.width) loop->shape[loop->ndim++] = ext_dim(call, loop->program.width);
  while (ndim > 0) loop->shape[loop->ndim++] = shape[--ndim];
  if (loop->ndim == 0) loop->shape[loop->ndim++] = 1;
}

static const char *name_of(const ext_row_value *value) {
  return value->name ? value->name : "the unnamed tensor";
}

/* Sets a tensor's strides along the loop's dims, by broadcasting rules: the last dims are matched
 * first. A `[...]` value has no dim 0. */
static ext_status match_dims(const row_loop *loop, const ext_row_value *value,
                             const ext_tensor *tensor, loop_operand *to) {
  int own = tensor->ndim - 1, first = !role_is_per_element(value->role);
  if (first && tensor->ndim == loop->ndim && loop->program.width) { /* it is [..., n] */
    if (value->entry < 0 || value->entry >= tensor->shape[own])
      return ext_fail(EXT_INVALID_ARGUMENT, "%s has no entry %d", name_of(value), value->entry);
    to->data += value->entry * tensor->strides[own--] * dtype_table[tensor->dtype].size;
  }
  for (int d = first; own >= 0; d++, own--) {
    if (tensor->shape[own] == 1) continue;
    if (d >= loop->ndim || tensor->shape[own] != loop->shape[d]) {
      return ext_fail(EXT_RUNTIME_ERROR, "%s has shape %s, which does not suit its role in a row",
                      name_of(value), ext_shape_text(tensor).chars);
    }
    to->strides[d] = tensor->strides[own];
  }
  return EXT_OK;
}

/* Looks a value's tensor up in the call. A uniform and a gathered value get the strides of their
 * index, which counts elements or rows in row-major order. */
static ext_status find_tensor(const row_loop *loop, const ext_row_value *value, row_tensor *found) {
  ext_call *call = loop->plan.call;
  loop_operand *to = &found->given;
  to->data = found->temporary = NULL;
  memset(to->strides, 0, (size_t)loop->ndim * sizeof *to->strides);
  for (int d = 1; value->role == EXT_GATHERED_INPUT && d < loop->ndim; d++)
    to->strides[d] = d == 1 ? 1 : loop->shape[1]; /* of the row's number */
  if (!has_tensor(value->role)) return EXT_OK;
  const ext_row_extras *extras = &loop->program.extras;
  bool is_output = role_is_output(value->role);
  const ext_tensor *tensor = !value->name
                                 ? (is_output ? extras->unnamed_output : extras->unnamed_input)
                             : is_output ? ext_output(call, value->name)
                                         : ext_input(call, value->name);
  if (!tensor || !tensor->data || tensor->size == 0) return EXT_OK;

  if (dtype_table[tensor->dtype].family > FAMILY_FLOAT) {
    return ext_fail(EXT_WRONG_TYPE, "%s is %s, which the row layer can't compute with",
                    value->name ? value->name : "a tensor", ext_dtype_name(tensor->dtype));
  }
  to->data = tensor->data;
  to->dtype = tensor->dtype;
  to->by_value = tensor->place.kind != loop->place.kind;
  if (value->role != EXT_ELEMENT_UNIFORM) return match_dims(loop, value, tensor, to);
  for (int d = 0; d < loop->ndim; d++)
    to->strides[d] = d == 0 ? 1 : to->strides[d - 1] * loop->shape[d - 1];
  return EXT_OK;
}

bool row_output_is_summed(const row_loop *loop, int value) {
  ext_row_role role = loop->program.values[value].role;
  const loop_operand *given = &loop->tensors[value].given;
  if (!role_is_output(role) || !given->data) return false;
  for (int d = !role_is_per_element(role); d < loop->ndim; d++) {
    if (given->strides[d] == 0 && loop->shape[d] != 1) return true;
  }
  return role == EXT_COLUMN_OUTPUT;
}

static void swap(int64_t *values, int a, int b) {
  int64_t held = values[a];
  values[a] = values[b];
  values[b] = held;
}

static void swap_dims(row_loop *loop, int a, int b) {
  swap(loop->shape, a, b);
  for (int k = 0; a != b && k < loop->program.value_count; k++)
    swap(loop->tensors[k].given.strides, a, b);
}

/* The strides that the loop's order follows: those of the largest tensor, and among equals those of
 * an output. */
static const int64_t *leading_strides(const row_loop *loop) {
  const int64_t *leader = NULL;
  int64_t best = 0;
  for (int k = 0; k < loop->program.value_count; k++) {
    ext_row_role role = loop->program.values[k].role;
    if (!has_strides(loop, k) || role == EXT_ELEMENT_UNIFORM) continue;
    const int64_t *strides = loop->tensors[k].given.strides;
    int64_t elements = 1;
    for (int d = 0; d < loop->ndim; d++) elements *= strides[d] ? loop->shape[d] : 1;
    if (2 * elements + role_is_output(role) <= best) continue;
    best = 2 * elements + role_is_output(role);
    leader = strides;
  }
  return leader;
}

/* Orders strides by size, but puts 0 last, as it wraps round to the largest key. */
static uint64_t sort_key(int64_t stride) { return (uint64_t)llabs(stride) - 1; }

/* An insertion sort of the dims from `first` on, so that the smallest stride is innermost. */
static void sort_dims(row_loop *loop, int first) {
  const int64_t *strides = leading_strides(loop);
  for (int d = first + 1; strides && d < loop->ndim; d++) {
    for (int at = d; at > first && sort_key(strides[at]) < sort_key(strides[at - 1]); at--)
      swap_dims(loop, at, at - 1);
  }
}

/* Whether two dims are laid out as one in every tensor. */
static bool can_merge(const row_loop *loop, int inner, int outer) {
  for (int k = 0; k < loop->program.value_count; k++) {
    const int64_t *strides = loop->tensors[k].given.strides;
    if (strides[outer] != strides[inner] * loop->shape[inner]) return false;
  }
  return true;
}

/* From `first` on, drops the dims of size 1, and merges neighbours. */
static void merge_dims(row_loop *loop, int first) {
  int kept = first;
  for (int d = first; d < loop->ndim; d++) {
    if (loop->shape[d] == 1) continue;
    if (kept > first && can_merge(loop, kept - 1, d)) {
      loop->shape[kept - 1] *= loop->shape[d];
    } else {
      swap_dims(loop, kept++, d);
    }
  }
  loop->ndim = kept ? kept : 1;
}

/* Whether every summed output is broadcast along a dim, so that a kernel can keep its sums in
 * registers while it goes that way. */
static bool keeps_sums(const row_loop *loop, int dim) {
  for (int k = 0; k < loop->program.value_count; k++) {
    if (role_is_per_element(loop->program.values[k].role) && row_output_is_summed(loop, k) &&
        loop->tensors[k].given.strides[dim] != 0)
      return false;
  }
  return true;
}

/* Chooses the dim along which segments run, and moves it to dim 1. It must keep the sums. Of those
 * that do, it is the innermost that is long enough, or else the longest. If none does, it is a new
 * dim of size 1. */
static void choose_segment(row_loop *loop) {
  enum { LONG_ENOUGH = 128 }; /* rows, among which a thread shares the cost of starting */
  int chosen = loop->ndim;
  loop->shape[chosen] = 1;
  /* A gather needs a segment's rows to have consecutive numbers, so only dim 1 will do. */
  const int last = loop->program.extras.gather ? 1 : loop->ndim - 1;
  for (int d = 1; d <= last && d < loop->ndim && loop->shape[chosen] < LONG_ENOUGH; d++) {
    if (loop->shape[d] > loop->shape[chosen] && keeps_sums(loop, d)) chosen = d;
  }
  if (chosen == loop->ndim) {
    for (int k = 0; k < loop->program.value_count; k++) loop->tensors[k].given.strides[chosen] = 0;
    loop->ndim++;
  }
  for (; chosen > 1; chosen--) swap_dims(loop, chosen, chosen - 1);
}

static ext_status find_tensors(row_loop *loop) {
  find_shape(loop);
  for (int k = 0; k < loop->program.value_count; k++)
    EXT_TRY(find_tensor(loop, &loop->program.values[k], &loop->tensors[k]));
  return EXT_OK;
}

ext_status row_lay_out(row_loop *loop) {
  int first = loop->program.width != NULL; /* a pointwise op's rows may run along any dim */
  EXT_TRY(find_tensors(loop));
  if (!loop->program.extras.gather) sort_dims(loop, first);
  merge_dims(loop, first);
  if (loop->ndim <= 1 + EXT_ROW_DIMS) choose_segment(loop);
  loop->copies_all = loop->ndim > 1 + EXT_ROW_DIMS;
  if (!loop->copies_all) return EXT_OK;

  /* The copies must be in row-major order, or a uniform's index would not be dense. So start again,
   * and don't sort. */
  EXT_TRY(find_tensors(loop));
  merge_dims(loop, first);
  return EXT_OK;
}
