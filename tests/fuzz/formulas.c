/* Fuzzes the formula compiler. An input is a .op file. The compiler must either point at a mistake
 * in it, or print plain text whose declarations the runtime takes. */
#include <ctype.h>
#include <ext_tensor/rows.h>

#include "declaration/op.h"
#include "fuzz.h"

/* The compiler has its own copy of some of the runtime's limits, two of them by the same names. */
#define MAX_PARAMS COMPILER_MAX_PARAMS
#define MAX_TYPE_VARIABLES COMPILER_MAX_TYPE_VARIABLES
#include "formula/formula.h"
#undef MAX_PARAMS
#undef MAX_TYPE_VARIABLES
_Static_assert((int)COMPILER_MAX_PARAMS == MAX_PARAMS, "");
_Static_assert((int)COMPILER_MAX_TYPE_VARIABLES == MAX_TYPE_VARIABLES, "");
_Static_assert(MAX_VALUES == EXT_ROW_MAX_VALUES && MAX_PASSES == EXT_ROW_MAX_PASSES, "");

enum { STAGES, C_CODE, CUDA_CODE, ERRORS, TEXT_COUNT };

static int count_of(const char *text, char wanted) {
  int count = 0;
  for (; *text; text++) count += *text == wanted;
  return count;
}

/* A place and a message, then the line, and then a caret. */
static void check_message(const char *message) {
  const char *name = "fuzzed.op:";
  REQUIRE(strncmp(message, name, strlen(name)) == 0);
  char *rest;
  REQUIRE(strtol(message + strlen(name), &rest, 10) >= 1 && *rest == ':');
  REQUIRE(strtol(rest + 1, &rest, 10) >= 1 && *rest == ':');
  REQUIRE(count_of(message, '\n') == 3 && strstr(message, " ^\n"));
}

/* Nothing of a comment may come through unescaped. */
static void check_code(const char *code) {
  for (const char *c = code; *c; c++) REQUIRE(*c == '\n' || isprint((unsigned char)*c));
  REQUIRE(!strstr(code, "??") && count_of(code, '"') % 2 == 0);
}

/* A field of the declaration that starts at `op`, as a new string. No such field has an escape. */
static char *field_of(const char *op, const char *start) {
  const char *found = strstr(op, start);
  if (!found || found > strstr(op, "\n};")) return NULL;
  found += strlen(start);
  return strndup(found, strcspn(found, "\""));
}

static ext_op *load(const char *text) {
  ext_op_def def = {.inputs = field_of(text, "\n    .inputs = \""),
                    .attrs = field_of(text, "\n    .attrs = \""),
                    .outputs = field_of(text, "\n    .outputs = \""),
                    .types = field_of(text, "\n    .types = \"")};
  const char *flags = strstr(text, "\n    .flags = ");
  REQUIRE(flags);
  const char *pointwise = strstr(flags, "EXT_OP_POINTWISE");
  def.flags = EXT_OP_ROWWISE;
  if (pointwise && pointwise < strchr(flags, ',')) def.flags |= EXT_OP_POINTWISE;

  ext_op *op = calloc(1, sizeof *op + declaration_names_size(&def));
  REQUIRE(op);
  const char *name = strchr(text, '(') + 1;
  op->library = "fuzzed";
  op->name = strndup(name, strcspn(name, ")"));
  op->def = def;
  REQUIRE(declaration_parse(op) == EXT_OK);
  return op;
}

static void unload(ext_op *op) {
  const char *texts[] = {op->name, op->def.inputs, op->def.attrs, op->def.outputs, op->def.types};
  for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) free((void *)texts[i]);
  free(op);
}

static void check_pair(const ext_op *a, const ext_op *b) {
  size_t stem = gradient_stem(a->name);
  REQUIRE(strcmp(a->name, b->name) != 0);
  if (stem == strlen(b->name) && strncmp(a->name, b->name, stem) == 0)
    REQUIRE(declaration_check_gradient(a, b) == EXT_OK);
}

static void check_declarations(const char *code) {
  ext_op *ops[2 * MAX_OPS];
  int count = 0;
  for (; (code = strstr(code, "\nEXT_OP(")); code++) ops[count++] = load(code);
  REQUIRE(count > 0);
  for (int i = 0; i < count; i++) {
    for (int j = 0; j < count; j++) {
      if (i != j) check_pair(ops[i], ops[j]);
    }
  }
  for (int i = 0; i < count; i++) unload(ops[i]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char *texts[TEXT_COUNT];
  size_t sizes[TEXT_COUNT];
  FILE *files[TEXT_COUNT];
  for (int i = 0; i < TEXT_COUNT; i++) {
    files[i] = open_memstream(&texts[i], &sizes[i]);
    REQUIRE(files[i]);
  }
  formula_outputs to = {files[STAGES], files[C_CODE], files[CUDA_CODE], "stages.h", files[ERRORS]};
  bool succeeded = formula_compile("fuzzed.op", (const char *)data, size, to);
  for (int i = 0; i < TEXT_COUNT; i++) REQUIRE(fclose(files[i]) == 0);
  if (succeeded) {
    REQUIRE(sizes[ERRORS] == 0);
    for (int i = STAGES; i <= CUDA_CODE; i++) check_code(texts[i]);
    check_declarations(texts[C_CODE]);
  } else {
    check_message(texts[ERRORS]);
  }
  for (int i = 0; i < TEXT_COUNT; i++) free(texts[i]);
  return 0;
}
