/* Takes a file through the steps of formula.h. */
#include "program.h"

/* Sets the source to a copy of the text that ends with a 0, has '\n' for every kind of line end,
 * and has no byte order mark. */
static void set_text(source *s, const char *text, size_t size) {
  s->text = s->end = "";
  if (size > MAX_FILE_BYTES)
    fail(s, s->text, "a file may have up to %d bytes; split it", MAX_FILE_BYTES);
  if (memchr(text, 0, size))
    fail(s, s->text, "this file holds zero bytes, as UTF-16 does; save it as UTF-8");
  char *copy = NEW(s, char, size + 1), *end = copy;
  for (size_t i = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; i < size; i++) {
    if (text[i] != '\r') {
      *end++ = text[i];
    } else if (i + 1 == size || text[i + 1] != '\n') {
      *end++ = '\n';
    }
  }
  s->text = copy;
  s->end = end;
}

static void print_preambles(formula_outputs to) {
  static const char notice[] =
      "/* Written by ext_tensor's formula compiler, for the row layer of ext_tensor/rows.h. */\n";
  fprintf(to.stages, "%s\n", notice);
  fprintf(to.c,
          "%s#include <ext_tensor/rows_cpu.h>\n\n"
          "/* A formula may compare what can only be equal, or only differ. */\n"
          "#pragma GCC diagnostic ignored \"-Wtautological-compare\"\n"
          "#pragma GCC diagnostic ignored \"-Wtype-limits\"\n\n"
          "#define real float\n#include \"%s\"\n#undef real\n\n"
          "#define real double /* for the constants too */\n#include \"%s\"\n\n",
          notice, to.stages_name, to.stages_name);
  fprintf(
      to.cuda,
      "%s#include <ext_tensor/rows.cuh>\n\n"
      "/* A formula may divide by 0, or have a constant that only a double holds. */\n"
      "#pragma nv_diag_suppress 39, 221, 222\n\n#include \"%s\"\n\n"
      "/* A build may compile this file in several parts at once. */\n"
      "#ifdef EXT_FORMULA_PARTS\n#define PARTS EXT_FORMULA_PARTS\n#define PART EXT_FORMULA_PART\n"
      "#else\n#define PARTS 1\n#define PART 0\n#endif\n\n",
      notice, to.stages_name);
}

static void print_direction(graph *g, const direction *d, formula_outputs to, int *kernels_so_far) {
  const program *p = plan(g, d);
  print_program(to.stages, p);
  print_constants(to.c, p);
  print_declaration(to.c, p, print_kernels(to.cuda, p, kernels_so_far));
}

/* Whether a column's result may depend on other columns, or on its own position. If not, the op is
 * declared EXT_OP_COLUMNWISE, and a host may shard its rows by columns. */
static bool mixes_columns(const graph *g) {
  for (int id = 0; id < g->count; id++) {
    const node *n = g->nodes[id];
    if (is_reduction(n) || n->op == WIDTH || n->op == COLUMN || n->op == ENTRY) return true;
  }
  return false;
}

static void compile(source *s, const char *text, size_t size, formula_outputs to) {
  set_text(s, text, size);
  const formula_file *builtins = parse_file(s, prelude), *file = parse_file(s, s->text);
  if (file->op_count == 0)
    fail(s, s->end,
         "there is no op here; write one, as in op twice(x: T[*]) -> (y: T[*]) { y = 2 * x; }");
  print_preambles(to);
  int kernel_count = 0;
  for (int i = 0; i < file->op_count; i++) {
    const formula *op = file->ops[i];
    graph g = {.source = s, .op = &op->signature, .at = op->signature.at};
    node *results[MAX_PARAMS] = {NULL};
    direction forward, backward;
    lower(&g, file, builtins, op, results);
    /* Ask before the gradient's nodes exist, as their sums don't forbid sharding. */
    g.mixes_columns = mixes_columns(&g);
    bool is_differentiable = make_directions(&g, results, &forward, &backward);
    print_direction(&g, &forward, to, &kernel_count);
    if (is_differentiable) print_direction(&g, &backward, to, &kernel_count);
  }
}

/* A longjmp leaves the changed locals of the function that called setjmp undefined. So this is a
 * function of its own, and `s` is its caller's. */
static bool try_to_compile(source *s, const char *text, size_t size, formula_outputs to) {
  if (setjmp(s->on_mistake)) return false;
  compile(s, text, size, to);
  return true;
}

bool formula_compile(const char *path, const char *text, size_t size, formula_outputs outputs) {
  source s = {.path = path, .errors = outputs.errors};
  bool succeeded = try_to_compile(&s, text, size, outputs);
  source_free(&s);
  return succeeded;
}
