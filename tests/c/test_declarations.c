/* Registering an op, and what is said about a mistake in its declaration. */
#include "support.h"

static ext_status write_1(ext_call *call) { return ext_tensor_fill(ext_output(call, "y"), 1); }
static ext_status write_2(ext_call *call) { return ext_tensor_fill(ext_output(call, "y"), 2); }

static const ext_op_def gives_1 = {.outputs = "y: int32[]", .cpu = write_1};
static const ext_op_def gives_2 = {.outputs = "y: int32[]", .cpu = write_2};

static const ext_op *declare(const char *library, const char *name, const ext_op_def *def) {
  return ext_op_register(EXT_ABI_VERSION, library, name, def, sizeof *def, NULL);
}

static ext_tensor *result_of(const ext_op *op) {
  ext_tensor *y = NULL;
  EXPECT_OK(ext_op_call(op, 0, NULL, 1, &y));
  return keep(y);
}

EXT_OP(one) = {.outputs = "y: int32[]", .cpu = write_1};

CPU_TEST(an_op_is_found_under_its_library) {
  ck_assert_ptr_nonnull(one_op);
  ck_assert_ptr_eq(ext_op_find("main.one"), one_op);
  EXPECT_NULL(ext_op_find("one"), EXT_INVALID_ARGUMENT, "'one'", "library.op");
  EXPECT_NULL(ext_op_find("mai.one"), EXT_INVALID_ARGUMENT, "'mai.one'");
  EXPECT_NULL(ext_op_find(NULL), EXT_INVALID_ARGUMENT, "NULL");
}

CPU_TEST(a_built_in_op_is_found_with_or_without_its_library) {
  ck_assert_ptr_nonnull(ext_op_find("prelu"));
  ck_assert_ptr_eq(ext_op_find("ext_tensor.prelu"), ext_op_find("prelu"));
}

CPU_TEST(two_libraries_may_use_one_name) {
  declare("left", "twin", &gives_1);
  declare("right", "twin", &gives_2);
  EXPECT_VALUES(result_of(ext_op_find("left.twin")), 1);
  EXPECT_VALUES(result_of(ext_op_find("right.twin")), 2);
}

CPU_TEST(registering_again_replaces_an_op_and_old_handles_keep_the_old_code) {
  const ext_op *old = declare("main", "reloaded", &gives_1);
  declare("main", "reloaded", &gives_2);
  EXPECT_VALUES(result_of(ext_op_find("main.reloaded")), 2);
  EXPECT_VALUES(result_of(old), 1);
}

CPU_TEST(fields_past_the_size_of_an_older_declaration_are_not_read) {
  static const ext_op_def def = {
      .outputs = "y: int32[]", .cpu = write_1, .flags = EXT_OP_POINTWISE};
  EXPECT_VALUES(result_of(ext_op_register(EXT_ABI_VERSION, "main", "older", &def,
                                          offsetof(ext_op_def, flags), NULL)),
                1);
}

CPU_TEST(an_op_from_a_newer_abi_asks_for_an_upgrade) {
  ext_op_register(EXT_ABI_VERSION + 1, "main", "newer", &gives_1, sizeof gives_1, NULL);
  EXPECT_NULL(ext_op_find("main.newer"), EXT_RUNTIME_ERROR, "newer", "ABI", "upgrade");
}

CPU_TEST(register_refuses_null) {
  EXPECT_NULL(declare(NULL, "op", &gives_1), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(declare("main", NULL, &gives_1), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(declare("main", "op", NULL), EXT_INVALID_ARGUMENT, "NULL");
}

CPU_TEST(a_field_or_flag_that_is_newer_than_the_runtime_asks_for_an_upgrade) {
  static struct {
    ext_op_def def;
    uint64_t later_field;
  } longer = {{.outputs = "y: int32[]", .cpu = write_1}, 0};
  static const ext_op_def flagged = {.flags = 1 << 20};
  EXPECT_VALUES(result_of(ext_op_register(1, "main", "longer", &longer.def, sizeof longer, NULL)),
                1);
  longer.later_field = 1;
  ext_op_register(1, "main", "longer", &longer.def, sizeof longer, NULL);
  declare("main", "flagged", &flagged);
  EXPECT_NULL(ext_op_find("main.longer"), EXT_RUNTIME_ERROR, "a field", "upgrade");
  EXPECT_NULL(ext_op_find("main.flagged"), EXT_RUNTIME_ERROR, ".flags", "upgrade");
}

/* ---- Mistakes. A '^' is not part of the text, but marks where the message must point --------- */

static char place[512];

static const char *unmarked(const char *field, const char *text) {
  const char *mark = text ? strchr(text, '^') : NULL;
  if (!mark) return text;
  static char plain[400];
  snprintf(plain, sizeof plain, "%.*s%s", (int)(mark - text), text, mark + 1);
  snprintf(place, sizeof place, ": .%s, at column %d of \"%s\": ", field, (int)(mark - text) + 1,
           plain);
  return plain;
}

static const ext_op *declare_marked(const char *library, const char *name, ext_op_def def) {
  snprintf(place, sizeof place, ": ");
  def.inputs = unmarked("inputs", def.inputs);
  def.attrs = unmarked("attrs", def.attrs);
  def.outputs = unmarked("outputs", def.outputs);
  def.types = unmarked("types", def.types);
  return declare(library, name, &def);
}

typedef struct mistake {
  ext_op_def def;
  const char *what;
} mistake;

#define POINTWISE .flags = EXT_OP_POINTWISE

static const mistake mistakes[] = {
    {{.types = "^: float32"}, "expected the name of a type variable"},
    {{.types = "T ^float32"}, "expected ':'"},
    {{.types = "T: float32 | ^"}, "expected a dtype"},
    {{.types = "T: float32^, I: int8"}, "expected ';'"},
    {{.types = "T: float32; ^T: int8"}, "'T' is declared twice"},
    {{.types = "T: float32; U: ^T"}, "'T' is neither a dtype"},

    {{.inputs = "x: int8[], ^, y: int8[]"}, "expected a name"},
    {{.inputs = "x ^float32[N]"}, "expected ':'"},
    {{.inputs = "x: ^[N]"}, "expected a dtype"},
    {{.inputs = "x: ^float33[N]"}, "'float33' is neither a dtype nor a variable of .types"},
    {{.inputs = "x: T | ^U[N]", .types = "T: int8; U: int16"}, "two type variables"},
    {{.inputs = "x: float32^"}, "expected '['"},
    {{.inputs = "x: float32[N^"}, "expected ']'"},
    {{.inputs = "x: float32[N ^/ 2]"}, "expected ']'"},
    {{.inputs = "x: float32[N] ^y: float32[N]"}, "expected ','"},
    {{.inputs = "x: float32[N], ^x: float32[N]"}, "'x' is declared twice"},
    {{.inputs = "^k: float32[N]", .attrs = "k: int"}, "'k' is declared twice"},
    {{.inputs = "^out: float32[N]"}, "'out' is the caller's name"},
    {{.inputs = "^in: float32[N]"}, "'in' is a keyword in Python"},
    {{.inputs = "x: mut ^shape float32[N]"}, "both 'mut' and 'shape'"},
    {{.inputs = "x: optional ^list(N) float32[]"}, "'list' comes once, right after the ':'"},
    {{.inputs = "x: list ^float32[]"}, "expected '('"},
    {{.inputs = "x: list(^) float32[]"}, "expected a name for the list's length"},
    {{.inputs = "x: list(N <= ^0) float32[]"}, "a limit from 1 to 4096"},
    {{.inputs = "x: list(^4097) float32[]"}, "a limit from 1 to 4096"},
    {{.inputs = "x: list(N ^< 4) float32[]"}, "expected ')'"},
    {{.inputs = "x: float32[N + ^]"}, "expected a dim"},
    {{.inputs = "x: float32[^-1]"}, "expected a dim"},
    {{.inputs = "x: float32[^2D]"}, "expected a dim"},
    {{.inputs = "x: float32[4294967296 * ^4294967296]"}, "the product overflows"},
    {{.inputs = "x: float32[A * ^B]"}, "nothing earlier gives a value to 'B'"},
    {{.inputs = "x: float32[A + ^A]"}, "nothing earlier gives a value to 'A'"},
    {{.inputs = "a: optional int8[A], x: int8[A + ^B]"}, "'B' in every call"},
    {{.inputs = "x: float32[A, A * A * A * ^A]"}, "more than 3 names in a product"},
    {{.inputs = "x: float32[1 + 2 + 3 + ^4]"}, "more than 3 terms"},
    {{.inputs = "x: float32[1, 2, 3, 4, 5, 6, 7, 8, ^9]"}, "more than 8 dims"},
    {{.inputs = "x: float32[..., N, ^*]"}, "one '*' or '...'"},
    {{.inputs = "x: float32[^?]"}, "'?' is for an output"},
    {{.inputs = "^x: list(N) float32[*]", POINTWISE}, "no lists"},
    {{.inputs = "x: ^broadcast float32[N]", POINTWISE}, "leave 'broadcast' out"},
    {{.inputs = "x: int8[N], y: broadcast ^mut int8[N]"}, "both 'mut' and 'broadcast'"},
    {{.inputs = "x: int8[N], y: list(2) ^broadcast int8[N]"}, "a list can't be 'broadcast'"},
    {{.inputs = "y: broadcast int8[^*]"}, "can't have '_' or '*'"},
    {{.inputs = "x: int8[N], ^y: broadcast int8[N, K]"}, "must give 'K' in every call"},
    {{.inputs = "^y: broadcast int8[N], x: optional int8[N]"}, "must give 'N' in every call"},
    {{.inputs = "x: int8[N], ^y: broadcast int8[..., N]"}, "must give '...' in every call"},
    {{.inputs = "x: float32[*], ^y: shape float32[*]", .outputs = "z: int8[*]", POINTWISE},
     "only if it gives gradients"},
    {{.inputs = "x: float32[*] read ^for y", .outputs = "y: int8[*]", POINTWISE},
     "only if it gives gradients"},
    {{.inputs = "x: float32[] read ^when"}, "expected 'for' or 'if'"},
    {{.inputs = "x: mut float32[] read ^for y"}, "does not go with 'mut'"},
    {{.inputs = "x: float32[] read for ^y", .outputs = "y: int8[]"}, "an optional output"},
    {{.inputs = "x: float32[] read for y ^z", .outputs = "y: optional int8[]"}, "expected ','"},
    {{.inputs = "x: float32[] read if ^n is up", .attrs = "n: int"}, "that is a choice"},
    {{.inputs = "x: float32[] read if way ^up", .attrs = "way: up | down"}, "expected 'is'"},
    {{.inputs = "x: float32[] read if way is ^left", .attrs = "way: up | down"},
     "a choice of 'way'"},
    {{.inputs = "x: float32[] read if ^ways is up", .attrs = "ways: list(K) up | down"},
     "same length"},

    {{.attrs = "eps: ^= 1"}, "expected the attribute's type"},
    {{.attrs = "eps: ^double"}, "'double' is not bool, int, float"},
    {{.attrs = "^lambda: float"}, "'lambda' is a keyword in Python"},
    {{.attrs = "eps: float = ^tiny"}, "a default that 'eps' can hold"},
    {{.attrs = "eps: float = ^1e-6f"}, "a default that 'eps' can hold"},
    {{.attrs = "n: int = ^1.5"}, "a default that 'n' can hold"},
    {{.attrs = "n: int = ^9223372036854775808"}, "a default that 'n' can hold"},
    {{.attrs = "causal: bool = ^True"}, "a default that 'causal' can hold"},
    {{.attrs = "label: string = ^'open"}, "a default that 'label' can hold"},
    {{.attrs = "dtype: O = ^int16", .types = "O: int8"}, "a default that 'dtype' can hold"},
    {{.attrs = "mode: up | down = ^left"}, "a default that 'mode' can hold"},
    {{.attrs = "mode: up | ^= up"}, "expected a choice"},
    {{.attrs = "mode: up | down/^UP"}, "'UP' is a choice already"},
    {{.attrs = "sizes: list(N) int = ^1"}, "expected '['"},
    {{.attrs = "sizes: list(N) int = [1, 2^"}, "expected ',' or ']'"},
    {{.attrs = "sizes: list(2) int = ^[1]"}, "a length that 'sizes' can't have"},
    {{.attrs = "sizes: list(N <= 1) int = ^[1, 2]"}, "a length that 'sizes' can't have"},

    {{.outputs = "y: ^mut float32[]"}, "'mut' and 'shape' are for inputs"},
    {{.inputs = "x: ^nograd float32[]"}, "'nograd' and 'saved' are for outputs"},
    {{.inputs = "x: ^saved float32[]"}, "'nograd' and 'saved' are for outputs"},
    {{.outputs = "y: saved float32[]^"}, "every output is 'saved'"},
    {{.inputs = "x: int8[]", .outputs = "^x_grad: saved int8[]"}, "can't be 'nograd' or 'saved'"},
    {{.inputs = "x: int8[]", .outputs = "y: int8[] ^= x"}, "'=' is for an <input>_grad"},
    {{.outputs = "x_grad: int8[] = ^"}, "expected the name of a gradient"},
    {{.outputs = "x_grad: int8[] = ^y_grad"}, "'y_grad' is neither an incoming gradient"},
    {{.inputs = "y_grad: optional int8[]", .outputs = "x_grad: int8[] = ^y_grad"},
     "'y_grad' must be one tensor that every call has"},
    {{.inputs = "y_grad: int16[]", .outputs = "x_grad: int8[] = ^y_grad"},
     "'y_grad' must have the dtypes of 'x_grad'"},
    {{.outputs = "y: float32[^M]"}, "nothing earlier gives a value to 'M'"},
    {{.outputs = "y: list(^M) float32[]"}, "nothing earlier gives a value to 'M'"},
    {{.inputs = "x: optional int8[N]", .outputs = "y: int8[^N]"}, "'N' in every call"},
    {{.attrs = "eps: float", .outputs = "y: int8[^eps]"}, "a value to 'eps'"},
    {{.outputs = "y: float32[^_]"}, "can't be '_'"},
    {{.inputs = "x: optional int8[...]", .outputs = "y: int8[^...]"}, "no input has a '...'"},
    {{.outputs = "y: float32[^*]"}, ".shape callback"},
    {{.outputs = "^y: float32 | int8[]"}, "needs one dtype"},
    {{.outputs = "^y: T[]", .types = "T: float32"}, "that an argument has"},
    {{.inputs = "x: optional T[]", .outputs = "^y: T[]", .types = "T: int8"}, "in every call"},
    {{.inputs = "x: T | bool[]", .outputs = "^y: T[]", .types = "T: int8"}, "in every call"},
    {{.inputs = "x: int8[]", .outputs = "^x_grad: int16[]"}, "'x_grad' takes after 'x'"},
    {{.inputs = "x: optional int8[]", .outputs = "^x_grad: int8[]"}, "'x_grad' takes after 'x'"},
    {{.inputs = "x: list(N) int8[]", .outputs = "^x_grad: int8[]"}, "'x_grad' takes after 'x'"},
    {{.inputs = "x: int8[*]", .outputs = "^", POINTWISE}, "at least one input, and one output"},
    {{.inputs = "x: int8[*]", .outputs = "y: int8[*], ^x_grad: int8[*]", POINTWISE},
     "all gradients, or none"},
    {{.inputs = "x: int8[N]", .outputs = "y: ^broadcast int8[N]"}, "only as the <input>_grad"},
    {{.inputs = "x: int8[N], y: broadcast int8[N]", .outputs = "^y_grad: int8[N]"},
     "'y_grad' takes after 'y'"},
    {{.inputs = "x: broadcast int8[N], y_grad: int8[N]",
      .outputs = "x_grad: broadcast int8[N] = ^y_grad"},
     "is a sum"},
    {{.inputs = "x: int8[*]", .outputs = "^y: int8[?]", POINTWISE}, "no list or '?'"},
};

TEST_ON(ON_CPU, a_mistake_is_placed_and_explained_by_find_and_by_call, COUNT(mistakes)) {
  const ext_op *op = declare_marked("main", "mistaken", mistakes[_i].def);
  const char *what = mistakes[_i].what;
  EXPECT_NULL(ext_op_find("main.mistaken"), EXT_RUNTIME_ERROR, "mistaken: ", place, what);
  EXPECT_ERROR(ext_op_call(op, 0, NULL, 0, NULL), EXT_RUNTIME_ERROR, "mistaken: ", place, what);
}

CPU_TEST(a_column_counts_characters_and_not_bytes) {
  declare("main", "accented", &(ext_op_def){.attrs = "a: string = 'é', b"});
  EXPECT_NULL(ext_op_find("main.accented"), EXT_RUNTIME_ERROR, "column 19 ");
}

/* Each text is its start, then its entry a number of times, then its end. */
static const struct {
  size_t field;
  const char *start, *entry, *end;
  int most;
  const char *what;
} limits[] = {
    {offsetof(ext_op_def, types), "", "T#: int8;", "", 8, "more than 8 type variables"},
    {offsetof(ext_op_def, inputs), "", "x#: int8[],", "", 32, "more than 32 inputs"},
    {offsetof(ext_op_def, inputs), "", "x#: int8[A#, B#],", "", 16, "more than 32 named dims"},
    {offsetof(ext_op_def, attrs), "mode: a", "|a#", "", 31, "more than 32 choices"},
    {offsetof(ext_op_def, attrs), "a: list(N) int = [0", ",#", "]", 127, "more than 128 default"},
};

static const ext_op *find_with_entries(int limit, int count) {
  char *text = zeroed(4096, 1), *end = stpcpy(text, limits[limit].start);
  for (int i = 0; i < count; i++) {
    for (const char *c = limits[limit].entry; *c; c++)
      end += *c == '#' ? sprintf(end, "%d", i) : sprintf(end, "%c", *c);
  }
  stpcpy(end, limits[limit].end);
  ext_op_def def = {0};
  *(const char **)((char *)&def + limits[limit].field) = text;
  declare("main", "large", &def);
  return ext_op_find("main.large");
}

TEST_ON(ON_CPU, a_declaration_may_reach_each_limit_but_not_pass_it, COUNT(limits)) {
  ck_assert_msg(find_with_entries(_i, limits[_i].most), "%s", ext_last_error());
  EXPECT_NULL(find_with_entries(_i, limits[_i].most + 1), EXT_RUNTIME_ERROR, limits[_i].what);
}

/* ---- Gradients ------------------------------------------------------------------------------- */

static const ext_op_def forward = {
    .inputs = "x: int8[N], ws: list(K) int8[N], bias: optional int8[N], like: shape int8[]",
    .attrs = "eps: float, sizes: list(R) int",
    .outputs = "y: int8[N]",
};

CPU_TEST(a_gradient_may_take_anything_of_its_op_and_the_gradients_of_outputs) {
  static const ext_op_def gradient = {
      .inputs =
          "y_grad: int8[N], y: int8[N], x: shape int8[N], ws: list(K) int8[N], "
          "bias: optional int8[N], like: shape int8[]",
      .attrs = "sizes: list(R) int, eps: float",
      .outputs = "x_grad: int8[*], ws_grad: list(K) optional int8[*], bias_grad: optional int8[N]",
  };
  const ext_op *op = declare("sound", "f_grad", &gradient);
  declare("sound", "f", &forward);
  ck_assert_msg(ext_op_find("sound.f_grad") == op, "%s", ext_last_error());
}

static const mistake gradient_mistakes[] = {
    {{.inputs = "x: int8[N], ^dy: int8[N]"},
     "'dy' is not an input, an output or <output>_grad of f"},
    {{.inputs = "^x_grad: int8[N]"}, "'x_grad' is not an input, an output or"},
    {{.inputs = "^eps: int8[N]"}, "'eps' is not an input, an output or"},
    {{.attrs = "eps: float, ^beta: float"}, "'beta' is not an attribute of f"},
    {{.attrs = "^eps: int"}, "has another type there"},
    {{.outputs = "^dx: int8[]"}, "'dx' is not <input>_grad for an input of f"},
    {{.outputs = "^y_grad: int8[]"}, "'y_grad' is not <input>_grad"},
    {{.inputs = "^ws: int8[N]"}, "'ws' must be a list, as in f"},
    {{.attrs = "^sizes: int"}, "'sizes' must be a list, as in f"},
    {{.outputs = "^x_grad: list(2) int8[]"}, "'x_grad' must not be a list, as in f"},
    {{.inputs = "^y_grad: mut int8[N]"}, "a gradient can't have a 'mut' input"},
    {{.inputs = "^bias: int8[N]"}, "'bias' must be optional, as in f"},
    {{.outputs = "^bias_grad: int8[]"}, "'bias_grad' must be optional, as in f"},
    {{.inputs = "^like: int8[]"}, "f reads only the shape of 'like'"},
    {{.outputs = "^like_grad: int8[]"}, "f reads only the shape of 'like'"},
};

TEST_ON(ON_CPU, a_gradient_that_does_not_fit_its_op_is_placed_and_explained,
        COUNT(gradient_mistakes)) {
  declare("unsound", "f", &forward);
  declare_marked("unsound", "f_grad", gradient_mistakes[_i].def);
  EXPECT_NULL(ext_op_find("unsound.f_grad"), EXT_RUNTIME_ERROR, "f_grad: ", place,
              gradient_mistakes[_i].what);
}

CPU_TEST(neither_an_op_in_place_nor_a_gradient_has_a_gradient) {
  static const ext_op_def in_place = {.inputs = "x: mut int8[]"}, nothing = {0};
  declare("main", "step", &in_place);
  declare("main", "step_grad", &nothing);
  EXPECT_NULL(ext_op_find("main.step_grad"), EXT_RUNTIME_ERROR,
              "step_grad: step has a 'mut' input");
  declare("main", "g", &nothing);
  declare("main", "g_grad", &nothing);
  declare("main", "g_grad_grad", &nothing);
  EXPECT_NULL(ext_op_find("main.g_grad_grad"), EXT_RUNTIME_ERROR, "no second derivatives");
}
