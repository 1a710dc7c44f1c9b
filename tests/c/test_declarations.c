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

static const struct {
  ext_op_def def;
  const char *where, *what;
} mistakes[] = {
    {{.inputs = "x float32[N]"}, ".inputs, at column 3", "expected ':'"},
    {{.inputs = "x: float33[N]"}, ".inputs", "'float33' is neither a dtype"},
    {{.inputs = "x: float32"}, ".inputs", "expected '['"},
    {{.inputs = "x: float32[N"}, ".inputs", "expected ']'"},
    {{.inputs = "x: float32[N +]"}, ".inputs", "expected a dim"},
    {{.inputs = "x: float32[N] y: float32[N]"}, ".inputs", "expected ','"},
    {{.inputs = "x: float32[N], x: float32[N]"}, ".inputs", "'x' is declared twice"},
    {{.inputs = "x: float32[A * B]"}, ".inputs", "nothing earlier gives a value to 'B'"},
    {{.inputs = "x: float32[..., N, ...]"}, ".inputs", "one '*' or '...'"},
    {{.inputs = "x: list(N <= 0) float32[]"}, ".inputs", "a limit from 1 to 4096"},
    {{.inputs = "out: float32[N]"}, ".inputs", "'out'"},
    {{.inputs = "x: T | U[N]", .types = "T: int8; U: int16"}, ".inputs", "two type variables"},
    {{.inputs = "x: list(N) float32[*]", .flags = EXT_OP_POINTWISE}, ".inputs", "no lists"},
    {{.outputs = "y: float32[M]"}, ".outputs", "nothing earlier gives a value to 'M'"},
    {{.outputs = "y: float32[_]"}, ".outputs", "can't be '_'"},
    {{.outputs = "y: float32[...]"}, ".outputs", "no input has a '...'"},
    {{.outputs = "y: float32[*]"}, ".outputs", ".shape callback"},
    {{.outputs = "y: float32 | int8[]"}, ".outputs", "needs one dtype"},
    {{.outputs = "y: T[]", .types = "T: float32"}, ".outputs", "that an argument has"},
    {{.inputs = "x: float32[*]", .flags = EXT_OP_POINTWISE}, ".outputs", "one output"},
    {{.attrs = "eps: double"}, ".attrs", "'double' is not bool, int, float"},
    {{.attrs = "eps: float = tiny"}, ".attrs", "a default that 'eps' can hold"},
    {{.attrs = "mode: up | down = left"}, ".attrs", "a default that 'mode' can hold"},
    {{.attrs = "label: string = 'open"}, ".attrs", "a default that 'label' can hold"},
    {{.attrs = "sizes: list(N) int = 1"}, ".attrs", "expected '['"},
    {{.types = "T: float32; T: int8"}, ".types", "'T' is declared twice"},
};

TEST_ON(ON_CPU, a_mistake_is_placed_and_explained_by_find_and_by_call, COUNT(mistakes)) {
  const ext_op *op = declare("main", "mistaken", &mistakes[_i].def);
  const char *where = mistakes[_i].where, *what = mistakes[_i].what;
  EXPECT_NULL(ext_op_find("main.mistaken"), EXT_RUNTIME_ERROR, "mistaken: ", where, what);
  EXPECT_ERROR(ext_op_call(op, 0, NULL, 0, NULL), EXT_RUNTIME_ERROR, "mistaken: ", where, what);
}
