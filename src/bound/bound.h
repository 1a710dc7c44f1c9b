/* A bound op's fields. */
#pragma once

#include <ext_tensor/bound.h>
#include <pthread.h>

#include "dispatch/host.h"

struct ext_bound {
  atomic_long users;
  const ext_op *op;
  ext_place place;
  param_set free_inputs;
  /* By param, and zero for a free input. A choice or a dtype is held by its name, which means the
   * same in a later build of the op. A plain number is held as a tensor. */
  ext_arg args[MAX_PARAMS];

  pthread_mutex_t copying;
  _Atomic(ext_bound *) elsewhere[1 + MAX_GPUS]; /* copies that calls made: the CPU's, then GPUs' */
};

static inline bool bound_is_free(const ext_bound *bound, int index) {
  return bound->free_inputs >> index & 1;
}

/* `count`, in a form that shows the static analyzer that only a list has several values. */
static inline int64_t count_of(const ext_arg *arg) {
  return arg->is_list || arg->count == 0 ? arg->count : 1;
}

/* The values of an argument, whether or not it is a list. A free input has none. */
static inline const param_value *values_of(const ext_arg *arg) {
  return arg->is_list ? arg->as.list : (const void *)&arg->as;
}

/* Puts the op's name before this thread's latest message. */
static inline ext_status bound_blame(const ext_bound *bound) {
  return error_prefix(bound->op->name);
}

/* ---- bind.c ---- */

/* As ext_bind. If `place` is not NULL, the weights go there. */
ext_bound *bound_make(const ext_op *op, int arg_count, const ext_arg *args, const ext_place *place);

/* ---- weights.c ---- */

/* A bound op with its own copy of `model`'s arguments, on `place`. */
ext_bound *bound_copy(const ext_bound *model, ext_place place);

/* The op or its copy on a place, which is made if need be and lasts as long. For hosts too. */
EXT_API const ext_bound *ext_host_bound_on(const ext_bound *bound, ext_place place);

/* ---- call.c ---- */

/* The index of a free input, or NONE after a failure that says why there is none. */
int bound_find_input(const ext_bound *bound, const char *name);

/* Puts the bound arguments among those of `merged`, which is by param too, closes the gaps, and
 * gives their count. */
int bound_merge(const ext_bound *bound, ext_arg *merged);
