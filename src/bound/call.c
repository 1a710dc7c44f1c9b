/* Calls a bound op: matches the caller's arguments to the free inputs, finds the weights on their
 * place, and merges the two into an ordinary call. */
#include "bound/bound.h"

static int nth_free_input(const ext_bound *bound, int n) {
  param_set left = bound->free_inputs;
  for (; left && n > 0; n--) param_set_take(&left);
  return left && n == 0 ? param_set_take(&left) : NONE;
}

const char *ext_bound_input(const ext_bound *bound, int index) {
  if (!bound) return error_null(__func__, "the bound op"), NULL;
  int found = nth_free_input(bound, index);
  return found == NONE ? NULL : bound->op->params[found].name;
}

COLD static ext_text text_of_free_inputs(const ext_bound *bound) {
  ext_text names = {""};
  for (int n = 0; ext_bound_input(bound, n); n++)
    text_append(&names, "%s%s", n ? ", " : "", ext_bound_input(bound, n));
  if (!bound->free_inputs) text_append(&names, "nothing");
  return names;
}

int bound_find_input(const ext_bound *bound, const char *name) {
  int index = op_find_param(bound->op, name, strlen(name));
  if (index != NONE && bound_is_free(bound, index)) return index;
  ext_fail(EXT_WRONG_TYPE, "'%.64s' is %s; this bound op takes %s", name,
           index != NONE && index < bound->op->arg_count ? "already bound" : "not an input",
           text_of_free_inputs(bound).chars);
  return NONE;
}

int bound_merge(const ext_bound *bound, ext_arg *merged) {
  int count = 0;
  for (int i = 0; i < bound->op->arg_count; i++) {
    ext_arg arg = bound_is_free(bound, i) ? merged[i] : bound->args[i];
    if (!arg.name) continue;
    if (count == i) arg.name = NULL; /* it can go by position, which saves a search by name */
    merged[count++] = arg;
  }
  return count;
}

/* Puts each of the caller's arguments at its param's index in `sorted`. An argument with no name
 * goes to the next free input after the previous argument's. */
static ext_status sort_by_param(const ext_bound *bound, int arg_count, const ext_arg *args,
                                ext_arg *sorted) {
  if (arg_count < 0 || (arg_count > 0 && !args))
    return ext_fail(EXT_INVALID_ARGUMENT, "args is NULL, or its count is negative");
  for (int i = 0; i < bound->op->arg_count; i++) sorted[i].name = NULL;
  param_set later = bound->free_inputs;
  for (const ext_arg *arg = args; arg < args + arg_count; arg++) {
    if (!arg->name && !later) {
      return ext_fail(EXT_WRONG_TYPE, "%d arguments were given, but this bound op takes %s",
                      arg_count, text_of_free_inputs(bound).chars);
    }
    int index = arg->name ? bound_find_input(bound, arg->name) : __builtin_ctz(later);
    if (index == NONE) return ext_last_status();
    const char *name = bound->op->params[index].name;
    if (sorted[index].name) return ext_fail(EXT_WRONG_TYPE, "%s is given twice", name);
    sorted[index] = *arg;
    sorted[index].name = name;
    later = bound->free_inputs & ~1U << index;
  }
  return EXT_OK;
}

/* The place of the first free input that has to be on the call's place, or else that of the
 * weights. The call itself checks that the other inputs agree. */
static ext_place place_of_call(const ext_bound *bound, const ext_arg *sorted) {
  for (param_set left = bound->free_inputs; left;) {
    int i = param_set_take(&left);
    const ext_arg *arg = &sorted[i];
    if (!arg->name || arg->kind != EXT_ARG_TENSOR || bound->op->params[i].shape_only) continue;
    if (arg->is_list && (arg->count < 1 || !arg->as.list)) continue;
    const ext_tensor *first = arg_values(arg)->tensor;
    if (first && !op_takes_as_scalar(bound->op, first)) return first->place;
  }
  return bound->place;
}

ext_status ext_bound_call(const ext_bound *bound, int arg_count, const ext_arg *args,
                          int output_count, ext_tensor **outputs) {
  if (!bound) return error_null(__func__, "the bound op");
  ext_arg merged[MAX_PARAMS];
  if (sort_by_param(bound, arg_count, args, merged) != EXT_OK) return bound_prefix_error(bound);
  const ext_bound *there = ext_host_bound_on(bound, place_of_call(bound, merged));
  if (!there) return ext_last_status();
  return ext_op_call(bound->op, bound_merge(there, merged), merged, output_count, outputs);
}
