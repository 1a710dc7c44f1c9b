/* What a bound op owns: a copy of each bound argument, and further copies on the other places where
 * it has been called. All are freed with its last reference. */
#include <stdlib.h>

#include "bound/bound.h"

static ext_status refuse_capture(ext_place from, ext_place to) {
  if (!gpu_is_capturing(from) && !gpu_is_capturing(to)) return EXT_OK;
  return ext_fail(EXT_RUNTIME_ERROR,
                  "weights can't be copied to %s during a graph capture; bind or move them first",
                  text_of_place(to).chars);
}

/* Copies a weight to `place` as a read-only tensor. It waits for the copy, so that any stream may
 * then read it with no further ordering. */
static ext_status copy_weight(const ext_op *op, const ext_tensor *from, ext_place place,
                              param_value *to) {
  /* A pointwise op takes a scalar on the CPU along with operands on any place. */
  if (op_is_pointwise(op) && from->ndim == 0) place = ext_cpu();
  EXT_TRY(refuse_capture(from->place, place));
  ext_tensor *copy = ext_tensor_copy_to(from, place);
  if (!copy) return ext_last_status();
  to->tensor = copy;
  copy->read_only = copy->borrowed = true;
  copy->is_number = from->is_number;
  return storage_freeze(copy->storage);
}

/* A deep copy. Even after a failure, `to` can be passed to free_argument. */
static ext_status copy_argument(const ext_op *op, const ext_arg *from, ext_place place,
                                ext_arg *to) {
  size_t bytes = (size_t)(from->count + 1) * sizeof(param_value);
  param_value *values = from->is_list ? calloc(1, bytes) : (void *)&to->as;
  if (!values) return error_no_memory(bytes);
  *to = (ext_arg){from->name, from->kind, from->is_list, from->count, {NULL}};
  if (from->is_list) to->as.list = values;

  for (int64_t k = 0; k < count_of(from); k++) {
    param_value value = arg_values(from)[k];
    if (from->kind == EXT_ARG_TENSOR) {
      EXT_TRY(copy_weight(op, value.tensor, place, &values[k]));
    } else if (from->kind == EXT_ARG_STRING) {
      values[k].string = strdup(value.string);
      if (!values[k].string) return error_no_memory(strlen(value.string));
    } else {
      values[k] = value;
    }
  }
  return EXT_OK;
}

static void free_argument(const ext_arg *arg) {
  for (int64_t k = 0; k < count_of(arg); k++) {
    if (arg->kind == EXT_ARG_TENSOR) ext_tensor_release((ext_tensor *)arg_values(arg)[k].tensor);
    if (arg->kind == EXT_ARG_STRING) free((void *)arg_values(arg)[k].string);
  }
  if (arg->is_list) free((void *)arg->as.list);
}

static void destroy(ext_bound *bound) {
  if (!bound) return;
  for (int i = 0; i < bound->op->arg_count; i++) free_argument(&bound->args[i]);
  pthread_mutex_destroy(&bound->copies_mutex);
  free(bound);
}

ext_bound *bound_copy(const ext_bound *model, ext_place place) {
  ext_bound *bound = malloc(sizeof *bound);
  if (!bound) return error_no_memory(sizeof *bound), NULL;
  *bound = (ext_bound){.references = 1,
                       .op = model->op,
                       .place = place,
                       .free_inputs = model->free_inputs,
                       .copies_mutex = PTHREAD_MUTEX_INITIALIZER};
  ext_status status = place_check(place);
  for (int i = 0; status == EXT_OK && i < model->op->arg_count; i++)
    status = copy_argument(model->op, &model->args[i], place, &bound->args[i]);
  if (status == EXT_OK) return bound;
  destroy(bound);
  return NULL;
}

const ext_bound *ext_host_bound_on(const ext_bound *bound, ext_place place) {
  if (place_same(place, bound->place)) return bound;
  if (place_check(place) != EXT_OK) return NULL;
  ext_bound *shared = (ext_bound *)bound; /* the copies are only a cache, so it is still const */
  _Atomic(ext_bound *) *copy = &shared->copies[place_is_gpu(place) ? 1 + place.index : 0];
  /* Double-checked locking: once the copy exists, no call takes the mutex. */
  if (!*copy) {
    pthread_mutex_lock(&shared->copies_mutex);
    if (!*copy) *copy = bound_copy(bound, place);
    pthread_mutex_unlock(&shared->copies_mutex);
  }
  if (!*copy) bound_prefix_error(bound);
  return *copy;
}

ext_bound *ext_bound_clone(const ext_bound *bound) {
  if (!bound) return error_null(__func__, "the bound op"), NULL;
  ext_bound *shared = (ext_bound *)bound;
  shared->references++;
  return shared;
}

ext_bound *ext_bound_to(const ext_bound *bound, ext_place place) {
  if (!bound) return error_null(__func__, "the bound op"), NULL;
  ext_bound *moved =
      place_same(place, bound->place) ? ext_bound_clone(bound) : bound_copy(bound, place);
  if (!moved) bound_prefix_error(bound);
  return moved;
}

void ext_bound_release(ext_bound *bound) {
  if (!bound || --bound->references > 0) return;
  for (int i = 0; i <= MAX_GPUS; i++) destroy(bound->copies[i]);
  destroy(bound);
}

ext_place ext_bound_place(const ext_bound *bound) {
  if (!bound) error_null(__func__, "the bound op");
  return bound ? bound->place : ext_cpu();
}
