/* Fuzzes the parser of declarations, and calls of what it accepts. An input is lines: an op's
 * inputs, attributes, outputs and types, and the same for its gradient. The bytes after them are
 * flags, and then arguments for a call. */
#include "arguments.h"
#include "dispatch/call.h"

/* In a block of its own, so that a read past its end is seen. */
static char *next_line(stream *s) {
  const uint8_t *start = s->at;
  while (s->at < s->end && *s->at != '\n') s->at++;
  char *line = strndup((const char *)start, (size_t)(s->at - start));
  next_byte(s);
  return line;
}

static ext_op_def next_declaration(stream *s) {
  ext_op_def def = {0};
  def.inputs = next_line(s);
  def.attrs = next_line(s);
  def.outputs = next_line(s);
  def.types = next_line(s);
  return def;
}

static ext_status no_rule(ext_call *call) {
  (void)call;
  return EXT_OK;
}

static void check_tensor(ext_call *call, const param *p, const ext_tensor *tensor) {
  if (!tensor) return;
  if (p->variadic == NONE) REQUIRE(tensor->ndim == p->rule_count);
  REQUIRE(call_check_shape(call, (origin){p, 0}, tensor) == EXT_OK);
  if (!op_is_pointwise(call->op) && p->gradient_of == NONE)
    REQUIRE(tensor->dtype == call_bound_dtype(call, p) || p->dtypes & dtype_bit(tensor->dtype));
  if (param_is_written(p) && !p->is_open) memset(tensor->data, 1, tensor_bytes(tensor));
}

static ext_status check_all(ext_call *call) {
  for (param_set left = call->op->tensors; left;) {
    int i = param_set_take(&left);
    for (int64_t k = 0; k < call->arguments[i].count; k++)
      check_tensor(call, &call->op->params[i], call->arguments[i].values[k].tensor);
  }
  return EXT_OK;
}

/* Not by ext_op_register, which keeps every op for good. */
static ext_op *parse(ext_op_def def, int flags) {
  ext_op *op = calloc(1, sizeof *op + declaration_names_size(&def));
  REQUIRE(op);
  op->library = op->name = "fuzzed";
  op->def = def;
  op->def.cpu = check_all;
  op->def.shape = flags & 2 ? no_rule : NULL;
  op->def.flags = flags & 1 ? EXT_OP_POINTWISE : 0;
  if (declaration_parse(op) == EXT_OK) return op;
  REQUIRE(strstr(ext_last_error(), "at column"));
  free(op);
  return NULL;
}

static void call(stream *s, const ext_op *op) {
  arguments a;
  ext_tensor *outputs[MOST_OUTPUTS] = {NULL};
  int count = op->has_output_list ? next_byte(s) % MOST_OUTPUTS : op_output_count(op);
  if (count > MOST_OUTPUTS) return;
  make_arguments(s, op, (param_set)((UINT64_C(1) << op->arg_count) - 1), &a);
  release_outputs(ext_op_call(op, a.count, a.args, count, outputs), outputs);
  release_arguments(&a);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  stream s = {data, data + size};
  ext_op_def defs[2];
  ext_op *ops[2];
  for (int i = 0; i < 2; i++) defs[i] = next_declaration(&s);
  int flags = next_byte(&s);
  for (int i = 0; i < 2; i++) ops[i] = parse(defs[i], flags);
  if (ops[0] && ops[1]) declaration_check_gradient(ops[1], ops[0]);
  for (int i = 0; i < 2; i++) {
    if (ops[i]) call(&s, ops[i]);
    free(ops[i]);
    const char *lines[] = {defs[i].inputs, defs[i].attrs, defs[i].outputs, defs[i].types};
    for (int k = 0; k < 4; k++) free((void *)lines[k]);
  }
  return 0;
}
