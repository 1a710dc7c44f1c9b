/* The inside of a bound op: an op with its attributes and some inputs fixed. ext_tensor/bound.h is
 * the public side, and explains weights and free inputs.
 *
 * A bound op is just a stored list of arguments. Calling one merges that list with the caller's
 * free inputs, and makes an ordinary call.
 *
 *   bind.c          checks the arguments that are to be bound
 *   weights.c       owns the copies of them, on each place, and counts references
 *   call.c          merges them with a call's arguments
 *   infer.c         infers the outputs' shapes; expressions.c handles symbolic sizes for it
 *   save.c          writes the format of format.h; restore.c reads it */
#pragma once

#include <ext_tensor/bound.h>
#include <pthread.h>

#include "dispatch/host.h"

struct ext_bound {
  atomic_long references; /* the reference count */
  const ext_op *op;
  ext_place place; /* of the weights */
  param_set free_inputs;
  /* The bound arguments, indexed by param. A free input's is all zeros. A choice or a dtype is held
   * by its name, which unlike its number means the same in a later build of the op. A plain number
   * that was passed for an input is held as a tensor. */
  ext_arg args[MAX_PARAMS];

  /* The copies on other places that calls have needed: the CPU's first, and then each GPU's. The
   * mutex is held while one is made. */
  pthread_mutex_t copies_mutex;
  _Atomic(ext_bound *) copies[1 + MAX_GPUS];
};

static inline bool bound_is_free(const ext_bound *bound, int index) {
  return bound->free_inputs >> index & 1;
}

/* How many values an argument has. This is `count`, written so that the static analyzer sees that
 * only a list has several. */
static inline int64_t count_of(const ext_arg *arg) {
  return arg->is_list || arg->count == 0 ? arg->count : 1;
}

/* The values of an argument, whether or not it is a list. A free input has none. */
static inline const param_value *arg_values(const ext_arg *arg) {
  return arg->is_list ? arg->as.list : (const void *)&arg->as;
}

/* Puts the op's name in front of this thread's latest error message, and returns its status. */
static inline ext_status bound_prefix_error(const ext_bound *bound) {
  return error_prefix(bound->op->name);
}

/* ---- bind.c ---- */

/* As ext_bind. If `place` is not NULL, the weights go there. */
ext_bound *bound_make(const ext_op *op, int arg_count, const ext_arg *args, const ext_place *place);

/* ---- weights.c ---- */

/* A new bound op with its own copy of `model`'s arguments, and the weights on `place`. */
ext_bound *bound_copy(const ext_bound *model, ext_place place);

/* `bound` itself if its weights are on `place`, and otherwise its copy there, which is made on
 * first use and lives as long as `bound`. It is exported for the Python extension. */
EXT_API const ext_bound *ext_host_bound_on(const ext_bound *bound, ext_place place);

/* ---- call.c ---- */

/* The param index of the free input called `name`. If there is none, it sets the error and gives
 * NONE. */
int bound_find_input(const ext_bound *bound, const char *name);

/* Makes the argument list of a call. `merged` comes in indexed by param, with the free inputs that
 * were given. This adds the bound arguments, closes the gaps, and returns the count. */
int bound_merge(const ext_bound *bound, ext_arg *merged);
