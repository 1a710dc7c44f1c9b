/* A valid call of each built-in op and gradient op, in forms that take different paths through its
 * kernels. The tests of failures and of threads make all of them, so a new op is added here. */
#pragma once

#include "support.h"

enum {
  BUILT_IN_OPS = 28,
  OP_FORMS = 4,
  OP_CASES = BUILT_IN_OPS * OP_FORMS,
  MAX_CASE_ARGS = 7,
  MAX_CASE_OUTPUTS = 5,
};

typedef struct op_case {
  const ext_op *op;
  int arg_count, input_count, output_count; /* the inputs are the first of the arguments */
  ext_arg args[MAX_CASE_ARGS];
} op_case;

extern const char *const built_in_ops[BUILT_IN_OPS];

/* On the place under test. Its tensors last until the test ends. */
op_case op_case_at(int index);

static inline ext_status run_case(const op_case *c, ext_tensor **outputs) {
  return ext_op_call(c->op, c->arg_count, c->args, c->output_count, outputs);
}

/* Whether two results, or two NULLs, have the same bits. Any thread may ask. */
bool same_bits(const ext_tensor *a, const ext_tensor *b);
