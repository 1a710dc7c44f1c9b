/* Helpers with which each op defines its two C functions of ext_tensor/ops.h. For example:
 *
 *   #define MY_ARGS ARGS(ext_arg_tensor(NULL, x), ext_arg_float(NULL, eps))
 *   return call_new(my_op, MY_ARGS);                    in ext_my
 *   return call_into(__func__, out, my_op, MY_ARGS);    in ext_my_into
 *
 * The arguments have no names, so they must come in the order of the op's declaration. */
#pragma once

#include <ext_tensor/ops.h>

/* Expands to two arguments: a count, and an array of ext_arg. */
#define ARGS(...) \
  (int)(sizeof((ext_arg[]){__VA_ARGS__}) / sizeof(ext_arg)), (ext_arg[]) { __VA_ARGS__ }

/* Calls an op that has one output, and returns that as a new tensor, or NULL on failure. */
static inline ext_tensor *call_new(const ext_op *op, int count, const ext_arg *args) {
  ext_tensor *out = NULL;
  return ext_op_call(op, count, args, 1, &out) == EXT_OK ? out : NULL;
}

/* Calls an op that has one output, and writes that to `out`. `function` is for the message. */
static inline ext_status call_into(const char *function, ext_tensor *out, const ext_op *op,
                                   int count, const ext_arg *args) {
  if (!out) return ext_fail(EXT_INVALID_ARGUMENT, "%s: out is NULL", function);
  return ext_op_call(op, count, args, 1, &out);
}
