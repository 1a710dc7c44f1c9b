/* Parses an op's declaration: its types, inputs and outputs. The other parse_*.c files do the
 * rest. docs/declarations.md has the grammar. */
#include <ext_tensor/pointwise_loop.h>
#include <string.h>

#include "base/python_names.h"
#include "declaration/parser.h"

int op_find_param(const ext_op *op, const char *name, size_t length) {
  for (int i = 0; i < op->param_count; i++) {
    if (strncmp(op->params[i].name, name, length) == 0 && op->params[i].name[length] == '\0')
      return i;
  }
  return NONE;
}

int op_find_type_variable(const ext_op *op, const char *name) {
  for (int i = 0; i < op->type_variable_count; i++) {
    if (strcmp(op->type_variables[i].name, name) == 0) return i;
  }
  return NONE;
}

/* Moves the scanner back to a param's name, to report a mistake in that param as a whole. */
static const scanner *back_to(parser *p, const param *whole) {
  p->scan.at = p->scan.text + whole->column;
  return &p->scan;
}

ext_status parse_add_param(parser *p, int index, const param *added) {
  ext_op *op = p->op;
  if (op->param_count == MAX_PARAMS)
    return scan_fail(back_to(p, added), "more than %d inputs, attributes and outputs", MAX_PARAMS);
  param *position = &op->params[index];
  memmove(position + 1, position, (size_t)(op->param_count++ - index) * sizeof *position);
  *position = *added;
  return EXT_OK;
}

/* `float16 | float32`, `any`, or, if `variable` is not NULL, `T | float32`. */
static ext_status parse_dtypes(parser *p, dtype_set *dtypes, int *variable) {
  do {
    const char *name = scan_name(&p->scan);
    if (!name) return scan_fail(&p->scan, "expected a dtype");
    int found = variable ? op_find_type_variable(p->op, name) : NONE;
    if (found != NONE) {
      if (*variable != NONE)
        return scan_fail(scan_back(&p->scan), "two type variables in one type");
      *variable = found;
    } else if (strcmp(name, "any") == 0) {
      *dtypes = ALL_DTYPES;
    } else if (ext_dtype_from_name(name) != EXT_NO_DTYPE) {
      *dtypes |= dtype_bit(ext_dtype_from_name(name));
    } else {
      return scan_fail(scan_back(&p->scan), "'%s' is neither a dtype nor a variable of .types",
                       name);
    }
  } while (scan_mark(&p->scan, "|"));
  return EXT_OK;
}

static ext_status parse_type_variable(parser *p) {
  ext_op *op = p->op;
  const char *name = scan_name(&p->scan);
  if (!name) return scan_fail(&p->scan, "expected the name of a type variable");
  if (op_find_type_variable(op, name) != NONE)
    return scan_fail(scan_back(&p->scan), "'%s' is declared twice", name);
  if (op->type_variable_count == MAX_TYPE_VARIABLES)
    return scan_fail(scan_back(&p->scan), "more than %d type variables", MAX_TYPE_VARIABLES);
  op->type_variables[op->type_variable_count].name = name;
  EXT_TRY(scan_expect(&p->scan, ":"));
  return parse_dtypes(p, &op->type_variables[op->type_variable_count++].dtypes, NULL);
}

/* Each name is a parameter in Python, and `out` is the caller's name for the outputs. */
static ext_status check_argument_name(parser *p, const char *name) {
  if (is_python_keyword(name))
    return scan_fail(scan_back(&p->scan), "'%s' is a keyword in Python; choose another name", name);
  return strcmp(name, "out") == 0
             ? scan_fail(scan_back(&p->scan), "'out' is the caller's name for the outputs")
             : EXT_OK;
}

ext_status parse_head(parser *p, param_kind kind, param *to) {
  ext_op *op = p->op;
  *to = (param){.kind = kind,
                .column = (int)(p->scan.at - p->scan.text),
                .named_dim = NONE,
                .gradient_of = NONE,
                .same_as = NONE,
                .type_variable = NONE,
                .variadic = NONE,
                .max_length = MAX_LIST_LENGTH};
  to->name = scan_name(&p->scan);
  if (!to->name) return scan_fail(&p->scan, "expected a name");
  if (op_find_param(op, to->name, strlen(to->name)) != NONE)
    return scan_fail(scan_back(&p->scan), "'%s' is declared twice", to->name);
  if (kind == PARAM_OUTPUT) {
    int stem = op_find_param(op, to->name, gradient_stem(to->name));
    if (stem < op->input_count) to->gradient_of = stem;
  } else {
    EXT_TRY(check_argument_name(p, to->name));
  }
  EXT_TRY(scan_expect(&p->scan, ":"));
  to->is_list = scan_keyword(&p->scan, "list");
  return to->is_list ? parse_list_length(p, to) : EXT_OK;
}

static ext_status check_broadcast(parser *p, const param *tensor) {
  const char *problem =
      tensor->mutated          ? "an input can't be both 'mut' and 'broadcast'"
      : tensor->is_list        ? "a list can't be 'broadcast'"
      : op_is_pointwise(p->op) ? "a pointwise op broadcasts every input, so leave 'broadcast' out"
      : tensor->kind == PARAM_OUTPUT && tensor->gradient_of == NONE
          ? "an output can be 'broadcast' only as the <input>_grad of such an input"
          : NULL;
  return problem ? scan_fail(scan_back(&p->scan), "%s", problem) : EXT_OK;
}

static ext_status parse_qualifiers(parser *p, param *tensor) {
  for (;;) {
    bool *qualifier = scan_keyword(&p->scan, "strided")     ? &tensor->strided
                      : scan_keyword(&p->scan, "optional")  ? &tensor->optional
                      : scan_keyword(&p->scan, "mut")       ? &tensor->mutated
                      : scan_keyword(&p->scan, "shape")     ? &tensor->shape_only
                      : scan_keyword(&p->scan, "broadcast") ? &tensor->broadcast
                      : scan_keyword(&p->scan, "nograd")    ? &tensor->nograd
                      : scan_keyword(&p->scan, "saved")     ? &tensor->saved
                                                            : NULL;
    if (!qualifier && scan_keyword(&p->scan, "list"))
      return scan_fail(scan_back(&p->scan), "'list' comes once, right after the ':'");
    if (!qualifier) return EXT_OK;
    *qualifier = true;
    if (tensor->kind == PARAM_OUTPUT && (tensor->mutated || tensor->shape_only))
      return scan_fail(scan_back(&p->scan), "'mut' and 'shape' are for inputs");
    if (tensor->kind == PARAM_INPUT && (tensor->nograd || tensor->saved))
      return scan_fail(scan_back(&p->scan), "'nograd' and 'saved' are for outputs");
    if (tensor->mutated && tensor->shape_only)
      return scan_fail(scan_back(&p->scan), "an input can't be both 'mut' and 'shape'");
    if (tensor->broadcast) EXT_TRY(check_broadcast(p, tensor));
  }
}

/* Whether an input always gives its type variable a dtype. `T | int8` does not when it is int8,
 * unless T may be int8 too. */
static bool settles_its_variable(const ext_op *op, const param *input) {
  return input->type_variable != NONE &&
         !(input->dtypes & ~op->type_variables[input->type_variable].dtypes);
}

static ext_status parse_tensor(parser *p, param_kind kind, param *tensor) {
  knowledge before = p->known;
  EXT_TRY(parse_head(p, kind, tensor));
  EXT_TRY(parse_qualifiers(p, tensor));
  EXT_TRY(parse_dtypes(p, &tensor->dtypes, &tensor->type_variable));
  EXT_TRY(parse_shape(p, tensor));
  bool in_every_call = kind == PARAM_INPUT && !tensor->optional;
  if (!in_every_call || tensor->broadcast) p->known = before;
  if (in_every_call && settles_its_variable(p->op, tensor))
    p->known.type_variables |= UINT64_C(1) << tensor->type_variable;
  return EXT_OK;
}

static ext_status parse_input(parser *p) {
  param input;
  EXT_TRY(parse_tensor(p, PARAM_INPUT, &input));
  if (op_is_pointwise(p->op) && input.is_list)
    return scan_fail(back_to(p, &input), "a pointwise op takes no lists");
  input.strided |= input.broadcast;
  p->op->mutates |= input.mutated;
  /* Attributes are parsed first, as dims may name them, but inputs stand first. */
  int index = p->op->input_count++;
  EXT_TRY(parse_add_param(p, index, &input));
  if (scan_keyword(&p->scan, "read")) { /* it names params that are not there yet */
    p->readings[index] = p->scan.at;
    p->scan.at += strcspn(p->scan.at, ",");
  }
  return EXT_OK;
}

static ext_status check_gradient_output(parser *p, const param *output) {
  const param *input = &p->op->params[output->gradient_of];
  if (output->is_list != input->is_list || output->broadcast != input->broadcast ||
      output->dtypes != input->dtypes || output->type_variable != input->type_variable ||
      (input->optional && !output->optional)) {
    return scan_fail(back_to(p, output),
                     "'%s' takes after '%s', so it needs that input's dtypes, 'list', 'optional' "
                     "and 'broadcast'",
                     output->name, input->name);
  }
  return EXT_OK;
}

/* What follows the `=` in `x_grad: T[N] = y_grad`. */
static ext_status parse_same_as(parser *p, param *output) {
  const ext_op *op = p->op;
  if (!gradient_stem(output->name) || output->is_list)
    return scan_fail(scan_back(&p->scan), "'=' is for an <input>_grad that is not a list");
  const char *name = scan_name(&p->scan);
  if (!name) return scan_fail(&p->scan, "expected the name of a gradient");
  output->same_as = op_find_param(op, name, strlen(name));
  const param *other = output->same_as == NONE ? NULL : &op->params[output->same_as];
  if (!other || !param_is_tensor(other) || !gradient_stem(name) || other->same_as != NONE) {
    return scan_fail(scan_back(&p->scan),
                     "'%s' is neither an incoming gradient nor an earlier one that is computed",
                     name);
  }
  int input = other->kind == PARAM_INPUT ? output->same_as : other->gradient_of;
  if (other->is_list || (input != NONE && op->params[input].optional) || other->shape_only ||
      (other->kind == PARAM_INPUT && p->readings[output->same_as]))
    return scan_fail(scan_back(&p->scan), "'%s' must be one tensor that every call has", name);
  if (output->broadcast || other->broadcast)
    return scan_fail(scan_back(&p->scan), "a 'broadcast' gradient is a sum, so it equals no other");
  if (other->type_variable != output->type_variable || other->dtypes != output->dtypes)
    return scan_fail(scan_back(&p->scan), "'%s' must have the dtypes of '%s'", name, output->name);
  return EXT_OK;
}

static bool has_dtype_in_every_call(const parser *p, const param *output) {
  if (output->type_variable != NONE)
    return !output->dtypes && p->known.type_variables >> output->type_variable & 1;
  return __builtin_popcountll(output->dtypes) == 1 || param_follows_precision(output);
}

static ext_status parse_output(parser *p) {
  ext_op *op = p->op;
  param output;
  EXT_TRY(parse_tensor(p, PARAM_OUTPUT, &output));
  if (output.gradient_of != NONE) {
    EXT_TRY(check_gradient_output(p, &output));
  } else if (!has_dtype_in_every_call(p, &output)) {
    return scan_fail(back_to(p, &output),
                     "an output needs one dtype, 'float32 | float64', or a type variable that an "
                     "argument has in every call");
  }
  if (output.gradient_of != NONE && (output.nograd || output.saved))
    return scan_fail(back_to(p, &output), "a gradient can't be 'nograd' or 'saved'");
  if (scan_mark(&p->scan, "=")) EXT_TRY(parse_same_as(p, &output));
  if (op_is_pointwise(op)) {
    if (output.is_list || output.is_open)
      return scan_fail(back_to(p, &output), "a pointwise op gives no list or '?'");
    if (op_output_count(op) == 0) op->gives_gradients = output.gradient_of != NONE;
    if (op->gives_gradients != (output.gradient_of != NONE))
      return scan_fail(back_to(p, &output),
                       "a pointwise op's outputs are all gradients, or none is");
    output.strided = true;
  }
  op->has_output_list |= output.is_list;
  EXT_TRY(parse_add_param(p, op->param_count - (output.saved ? 0 : op->saved_count), &output));
  op->saved_count += output.saved;
  return EXT_OK;
}

static ext_status parse_field(parser *p, const char *field, const char *text, const char *separator,
                              ext_status (*parse_entry)(parser *)) {
  p->scan.field = field;
  p->scan.at = p->scan.text = text ? text : "";
  while (!scan_at_end(&p->scan)) {
    EXT_TRY(parse_entry(p));
    if (!scan_at_end(&p->scan)) EXT_TRY(scan_expect(&p->scan, separator));
  }
  return EXT_OK;
}

size_t declaration_names_size(const ext_op_def *def) {
  const char *fields[] = {def->inputs, def->attrs, def->outputs, def->types};
  size_t length = 0;
  for (int i = 0; i < 4; i++) length += fields[i] ? strlen(fields[i]) : 0;
  /* At worst a character is kept twice, in a name and in a shape's text, each time with a NUL. */
  return 4 * length;
}

static ext_status finish_input(parser *p, int index) {
  ext_op *op = p->op;
  p->scan.field = "inputs";
  p->scan.text = op->def.inputs;
  const param *input = &op->params[index];
  if (input->broadcast) EXT_TRY(parse_check_dims_given(p, input, back_to(p, input)));
  if (input->shape_only && op_is_pointwise(op) && !op->gives_gradients) {
    return scan_fail(back_to(p, input),
                     "a pointwise op may take a 'shape' input only if it gives gradients");
  }
  if (!p->readings[index]) return EXT_OK;
  p->scan.taken = p->scan.at = p->readings[index];
  if (op_is_pointwise(op) && !op->gives_gradients)
    return scan_fail(&p->scan, "a pointwise op may say 'read' only if it gives gradients");
  op->reads_at_times = true;
  return parse_reading(p, &op->params[index]);
}

/* Adds a param to the op's sets, which spare each call from looking through all the params. */
static void index_param(ext_op *op, int index) {
  const param *p = &op->params[index];
  param_set bit = 1U << index;
  bool takes_any_shape = p->rule_count == 1 && p->rules[0].kind == DIM_REST;
  if (param_is_tensor(p)) op->tensors |= bit;
  if (param_is_written(p)) op->written |= bit;
  /* In a pointwise op, `=` holds only if nothing is broadcast, so the kernel computes it anyway. */
  if (p->same_as != NONE && !op_is_pointwise(op)) op->copies |= bit;
  if (p->kind == PARAM_INPUT || p->kind == PARAM_DTYPE) op->typed_args |= bit;
  if (p->kind == PARAM_INPUT && !takes_any_shape && !p->broadcast) op->shaped_inputs |= bit;
  if (p->kind == PARAM_INPUT && p->broadcast) op->broadcast_inputs |= bit;
  if (p->kind != PARAM_OUTPUT && p->named_dim != NONE) op->dim_givers |= bit;
  op->has_dims |= (param_is_tensor(p) && !takes_any_shape) || (p->is_list && p->named_dim != NONE);
  op->first_with_initial[(unsigned char)p->name[0] % INITIALS] = (uint8_t)index;
}

static bool suits_shared_loops(const ext_op *op) {
  for (int i = 0; i < op->input_count; i++) {
    if (op->params[i].optional || op->params[i].mutated) return false;
  }
  return op_is_pointwise(op) && op->input_count <= EXT_POINTWISE_MAX_INPUTS &&
         (op->gives_gradients || op_output_count(op) == 1);
}

/* The fast path of dispatch/alike.c needs every tensor to share one type variable, and no dims. */
static dtype_set op_alike_dtypes(const ext_op *op) {
  if (!op->suits_shared_loops || op->type_variable_count != 1 || op->has_dims) return 0;
  for (const param *p = op->params; p < op->params + op->param_count; p++) {
    if (p->kind == PARAM_DTYPE) return 0;
    if (param_is_tensor(p) && (p->type_variable == NONE || p->gradient_of != NONE)) return 0;
  }
  return op->type_variables[0].dtypes;
}

ext_status declaration_parse(ext_op *op) {
  parser p = {.scan.names = op->names, .op = op};
  EXT_TRY(parse_field(&p, "types", op->def.types, ";", parse_type_variable));
  EXT_TRY(parse_field(&p, "attrs", op->def.attrs, ",", parse_attribute));
  EXT_TRY(parse_field(&p, "inputs", op->def.inputs, ",", parse_input));
  op->arg_count = op->param_count;
  EXT_TRY(parse_field(&p, "outputs", op->def.outputs, ",", parse_output));
  if (op_is_pointwise(op) && (op->input_count == 0 || (op_output_count(op) == 0 && !op->mutates)))
    return scan_fail(&p.scan,
                     "a pointwise op has at least one input, and one output or 'mut' input");
  if (op->saved_count > 0 && op_returned_count(op) == 0)
    return scan_fail(&p.scan, "every output is 'saved', so there is nothing to take a gradient of");
  for (int i = 0; i < op->input_count; i++) EXT_TRY(finish_input(&p, i));
  for (int i = op->param_count - 1; i >= 0; i--) index_param(op, i);
  op->suits_shared_loops = suits_shared_loops(op);
  op->alike_dtypes = op_alike_dtypes(op);
  return op->def.expressions_ ? expressions_check(op) : EXT_OK;
}
