/* Prints a direction's EXT_OP, in the notation of docs/declarations.md, and its `cpu` and `gpu`
 * functions, which call the row layer. */
#include <ctype.h>

#include "program.h"

/* A field of the declaration, such as `.inputs`, as a list that grows. */
typedef struct field {
  source *source;
  const char *separator, *text;
  int count;
} field;

static void append(field *f, const char *entry) {
  f->text = f->count++ ? format_text(f->source, "%s%s%s", f->text, f->separator, entry) : entry;
}

static const char *dtypes_text(source *s, const char *variable, dtype_set dtypes) {
  field f = {s, " | ", "", 0};
  if (variable) append(&f, variable);
  for (; dtypes; dtypes &= dtypes - 1) append(&f, dtype_name(__builtin_ctz(dtypes)));
  return f.text;
}

static const char *type_text(const graph *g, const param *p) {
  static const char *const before_width[] = {"..., ", "...", "", "", "*"};
  bool has_width = p->shape == SHAPE_ELEMENTS || p->shape == SHAPE_COLUMNS;
  const char *variable = p->variable == NONE ? NULL : g->op->variables[p->variable].name;
  return format_text(g->source, "%s%s[%s%s]", p->broadcast ? "broadcast " : "",
                     dtypes_text(g->source, variable, p->dtypes), before_width[p->shape],
                     has_width ? g->op->width : "");
}

static const char *attribute_text(const graph *g, const param *p) {
  const char *kind = p->kind == PARAM_BOOL    ? "bool"
                     : p->kind == PARAM_INT   ? "int"
                     : p->kind == PARAM_FLOAT ? "float"
                                              : g->op->variables[p->variable].name;
  return format_text(g->source, "%s: %s%s%s", p->name, kind, p->default_text ? " = " : "",
                     p->default_text ? p->default_text : "");
}

static const char *stats_text(const program *p, const char *qualifiers) {
  return format_text(p->g->source, "row_stats: %s float32 | float64[..., %d]", qualifiers,
                     p->direction->saved_count);
}

static void describe_forward(const program *p, field *inputs, field *outputs) {
  const graph *g = p->g;
  for (const param *t = g->op->params; t < g->op->params + g->op->param_count; t++) {
    const char *qualifier = t->optional  ? "optional "
                            : t->mutated ? "mut "
                            : t->nograd  ? "nograd "
                                         : "";
    if (t->kind == PARAM_INPUT)
      append(inputs,
             format_text(g->source, "%s: strided %s%s", t->name, qualifier, type_text(g, t)));
    if (t->kind == PARAM_OUTPUT)
      append(outputs, format_text(g->source, "%s: %s%s", t->name, qualifier, type_text(g, t)));
  }
  if (p->direction->saved_count) append(outputs, stats_text(p, "saved optional"));
}

/* The gradients that read a tensor's values, for its `read for`. `needs[i]` marks the nodes that
 * the gradient of param i depends on. */
static field readers_of(const program *p, int tensor, bool *const *needs) {
  const graph *g = p->g;
  field readers = {g->source, " | ", "", 0};
  for (const value *v = p->values; v < p->values + p->value_count; v++) {
    const node *n = v->is_output ? NULL : v->node;
    if (!n || (n->op != LOAD && n->op != UNIFORM) || n->index != tensor) continue;
    if (n->op == UNIFORM) return (field){.count = MAX_PARAMS}; /* a seed is too small to drop */
    for (int i = 0; i < g->op->param_count; i++) {
      if (needs[i] && needs[i][n->id])
        append(&readers, format_text(g->source, "%s_grad", g->op->params[i].name));
    }
  }
  return readers;
}

/* The gradient op takes every input of the forward, so that it sees the same shapes and dtypes. One
 * whose values it does not read is declared `shape`, and so no host keeps it. */
static void describe_gradient(const program *p, field *inputs, field *outputs) {
  const graph *g = p->g;
  const signature *op = g->op;
  const direction *d = p->direction;
  bool *needs[MAX_PARAMS] = {NULL};
  for (int i = 0; i < op->param_count; i++) {
    if (!d->results[i]) continue;
    needs[i] = needed_by(g, d, i);
    const char *equal = d->same_as[i] ? format_text(g->source, " = %s_grad", d->same_as[i]) : "";
    append(outputs, format_text(g->source, "%s_grad: optional %s%s", op->params[i].name,
                                type_text(g, &op->params[i]), equal));
  }
  for (int i = 0; i < op->param_count; i++) {
    const param *t = &op->params[i];
    field readers = readers_of(p, i, needs);
    if (t->kind != PARAM_INPUT && readers.count == 0) continue;
    bool is_read_at_times = readers.count > 0 && readers.count < outputs->count;
    append(inputs,
           format_text(g->source, "%s: %s %s%s%s%s", t->name, readers.count ? "strided" : "shape",
                       t->optional ? "optional " : "", type_text(g, t),
                       is_read_at_times ? " read for " : "", is_read_at_times ? readers.text : ""));
  }
  if (d->saved_count) append(inputs, stats_text(p, "strided"));
  for (const param *t = op->params; t < op->params + op->param_count; t++) {
    if (t->kind != PARAM_OUTPUT || !has_gradient(op, t)) continue;
    append(inputs, format_text(g->source, "%s_grad: strided %s%s", t->name,
                               outputs_with_gradients(op) > 1 ? "optional " : "", type_text(g, t)));
  }
}

/* Prints a field as a C string, with unusual characters escaped. Those include ?, as two would
 * start a trigraph, and @, which the builders look for in the preprocessor's output. */
static void print_field(FILE *to, const char *name, const char *text) {
  if (!*text) return;
  fprintf(to, "    .%s = \"", name);
  for (const unsigned char *c = (const unsigned char *)text; *c; c++)
    fprintf(to, isprint(*c) && !strchr("\"\\?@", *c) ? "%c" : "\\%03o", *c);
  fputs("\",\n", to);
}

static void print_kernel_functions(FILE *to, source *s, const char *name, int kernel_count) {
  const char *id = format_text(s, "op_%s", name);
  fprintf(to, "static ext_status %s_on_cpu(ext_call *call) {\n", id);
  fputs("  if (ext_rows_need_double(call))\n", to);
  fprintf(to, "    return EXT_ROWS_CPU(call, %s, double, %s_constants);\n", id, id);
  fprintf(to, "  return EXT_ROWS_CPU(call, %s, float, %s_constants);\n", id, id);
  fputs("}\n\n#ifdef EXT_WITH_CUDA\n", to);
  for (int i = 0; i < kernel_count; i++)
    fprintf(to, "extern const ext_row_kernel %s_kernel_%d;\n", id, i);
  fprintf(to, "\nstatic ext_status %s_on_gpu(ext_call *call) {\n", id);
  fprintf(to, "  return EXT_ROWS_GPU(call, %s, %s_constants", id, id);
  for (int i = 0; i < kernel_count; i++)
    fprintf(to, ",\n                      &%s_kernel_%d", id, i);
  fputs(");\n}\n#endif\n\n", to);
}

static const char *flags_text(const graph *g) {
  bool draws_numbers = false;
  for (int id = 0; id < g->count; id++) draws_numbers |= g->nodes[id]->op == UNIFORM;
  const char *columns = g->mixes_columns ? "" : " | EXT_OP_COLUMNWISE";
  return format_text(g->source, "EXT_OP_ROWWISE%s%s",
                     g->op->is_pointwise ? " | EXT_OP_POINTWISE" : columns,
                     draws_numbers ? " | EXT_OP_POSITIONAL" : "");
}

void print_declaration(FILE *to, const program *p, int kernel_count) {
  const signature *op = p->g->op;
  source *s = p->g->source;
  const char *name = p->direction->name;
  field inputs = {s, ", ", "", 0}, attributes = inputs, outputs = inputs, types = {s, "; ", "", 0};
  (p->direction->is_gradient ? describe_gradient : describe_forward)(p, &inputs, &outputs);
  for (const param *t = op->params; t < op->params + op->param_count; t++) {
    if (!is_tensor(t)) append(&attributes, attribute_text(p->g, t));
  }
  for (const type_variable *t = op->variables; t < op->variables + op->variable_count; t++)
    append(&types, format_text(s, "%s: %s", t->name, dtypes_text(s, NULL, t->dtypes)));
  int count = inputs.count + attributes.count + outputs.count;
  if (count > MAX_PARAMS)
    fail(s, op->at,
         "%s would have %d inputs, attributes and outputs, but the limit is %d; split it into "
         "several ops",
         name, count, MAX_PARAMS);

  print_kernel_functions(to, s, name, kernel_count);
  fprintf(to, "EXT_OP(%s) = {\n", name);
  print_field(
      to, "doc",
      p->direction->is_gradient ? format_text(s, "The gradient of %s.", op->name) : op->doc);
  print_field(to, "inputs", inputs.text);
  print_field(to, "attrs", attributes.text);
  print_field(to, "outputs", outputs.text);
  print_field(to, "types", types.text);
  fprintf(to, "    .cpu = op_%s_on_cpu,\n    .gpu = EXT_GPU(op_%s_on_gpu),\n", name, name);
  fprintf(to, "    .flags = %s,\n};\n\n", flags_text(p->g));
}
